"""Torch's own ways to train on NCCL give the unsharded model's results, and no verdict."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint, fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import parallel

import rankwise
from suites.gpus.backends import NCCL

pytestmark = pytest.mark.ranks(2, backend=NCCL)


def model_and_rows(world_size):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8)) for _ in range(2)]
    return nn.Sequential(*blocks), torch.randn(world_size, 4, 8)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model.cuda(), bucket_cap_mb=0.0005)


def ddp_with_a_hook(model):
    model = ddp(model)
    model.register_comm_hook(None, allreduce_hook)
    return model


def ddp_on_gloo(model):
    return nn.parallel.DistributedDataParallel(
        model.cuda(), process_group=dist.new_group(backend="gloo")
    )


def fsdp1(model, offload=False):
    policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    options = {"cpu_offload": fsdp.CPUOffload(offload), "device_id": torch.cuda.current_device()}
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)


def fsdp1_with_offload(model):
    return fsdp1(model, offload=True)


def fsdp2(model, **options):
    for module in (*model, model):
        fsdp.fully_shard(module, **options)
    return model


def fsdp2_with_offload(model):
    return fsdp2(model, offload_policy=fsdp.CPUOffloadPolicy())


def hybrid_fsdp2(model):
    shape = dist.get_world_size(), 1
    return fsdp2(model, mesh=init_device_mesh("cuda", shape, mesh_dim_names=("copies", "shards")))


def train(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
    return model(rows).detach().cpu()


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize(
    "wrap",
    [
        ddp,
        ddp_with_a_hook,
        ddp_on_gloo,
        fsdp1,
        fsdp1_with_offload,
        fsdp2,
        fsdp2_with_offload,
        hybrid_fsdp2,
    ],
)
def test_data_parallel(wrap, rank, world_size):
    reference, rows = model_and_rows(world_size)
    actual = train(wrap(copy.deepcopy(reference)), rows[rank].cuda())
    torch.testing.assert_close(actual, train(reference, rows)[rank])


def test_tensor_parallel(world_size):
    reference, rows = model_and_rows(world_size)
    model, mesh = copy.deepcopy(reference).cuda(), init_device_mesh("cuda", (world_size,))
    plan = {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()}
    actual = train(parallel.parallelize_module(model, mesh, plan), rows.cuda())
    torch.testing.assert_close(actual, train(reference, rows))


@pytest.mark.ranks(2, backend=NCCL, only=True)
def test_pipeline(rank, rank_device):
    reference, rows = model_and_rows(4)
    block = copy.deepcopy(reference[rank]).cuda()
    schedule = Schedule1F1B(PipelineStage(block, rank, 2, rank_device), 4, nn.functional.mse_loss)
    if rank == 0:
        schedule.step(rows.cuda())
    else:
        schedule.step(target=rows.cuda())
    nn.functional.mse_loss(reference(rows), rows).backward()
    torch.testing.assert_close(block[0].weight.grad.cpu(), reference[rank][0].weight.grad)


def test_checkpoint(world_size, shared_tmp_path):
    reference, _ = model_and_rows(world_size)
    saved = fsdp2(copy.deepcopy(reference)).state_dict()
    checkpoint.save(saved, checkpoint_id=shared_tmp_path)
    state = {name: torch.zeros_like(value) for name, value in saved.items()}
    checkpoint.load(state, checkpoint_id=shared_tmp_path)
    loaded = {name: value.full_tensor().cpu() for name, value in state.items()}
    torch.testing.assert_close(loaded, dict(reference.state_dict()))


def test_our_own_checks_need_no_cpu_backend(rank, world_size):
    reference, rows = model_and_rows(world_size)
    model = ddp(copy.deepcopy(reference))
    with rankwise.compare(model, reference):
        model(rows[rank].cuda()).square().mean().backward()
        reference(rows.flatten(0, 1)).square().mean().backward()
    rankwise.assert_replicated(model)
