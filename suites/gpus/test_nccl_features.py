"""Features that lean on side streams or on CUDA's own kernels match the plain model, with no verdict."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import checkpoint, fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor, parallel
from torch.testing import assert_close

from suites.gpus.test_nccl_training import fsdp2, model_and_rows, train

pytestmark = pytest.mark.ranks(2, backend="nccl-only")
BFLOAT16 = {"atol": 0.02, "rtol": 0.02, "check_dtype": False}


def test_sync_batch_norm(rank, world_size):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    rows = torch.randn(4 * world_size, 8)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)).cuda()
    actual = train(nn.parallel.DistributedDataParallel(model), rows.chunk(world_size)[rank].cuda())
    assert_close(actual, train(reference, rows).chunk(world_size)[rank])
    assert_close(model[1].running_var.cpu(), reference[1].running_var)


def test_fsdp1_with_mixed_precision_and_prefetching(rank, world_size):
    reference, rows = model_and_rows(world_size)
    model = fsdp.FullyShardedDataParallel(
        copy.deepcopy(reference).cuda(),
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({nn.Linear}),
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.bfloat16),
        forward_prefetch=True,
        use_orig_params=True,
    )
    assert_close(train(model, rows[rank].cuda()), train(reference, rows)[rank], **BFLOAT16)


@pytest.mark.ranks(4, backend="nccl-only", only=True)
@pytest.mark.parametrize("inner", ["shards", "tensor parallel"])
def test_fsdp2_on_two_dimensions(rank, inner):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("outer", "inner"))
    reference, rows = model_and_rows(4)
    model = copy.deepcopy(reference).cuda()
    if inner == "tensor parallel":
        plan = {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["inner"], plan)
        mesh, rows, rank = mesh["outer"], rows[:2], rank // 2
    fsdp2(model, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_close(train(model, rows[rank].cuda()), train(reference, rows)[rank], **BFLOAT16)


@pytest.mark.ranks(2, backend="nccl-only", only=True)
def test_an_interleaved_pipeline(rank, rank_device):
    torch.manual_seed(0)
    reference, rows = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), torch.randn(8, 8)
    stages = [
        pipelining.PipelineStage(copy.deepcopy(reference[index]).cuda(), index, 4, rank_device)
        for index in (rank, rank + 2)
    ]
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, F.mse_loss)
    if rank == 0:
        schedule.step(rows.cuda())
    else:
        schedule.step(target=rows.cuda())
    F.mse_loss(reference(rows), rows).backward()
    assert_close(stages[0].submod.weight.grad.cpu(), reference[rank].weight.grad)


def test_training_goes_on_during_a_save(rank, world_size, shared_tmp_path):
    reference, rows = model_and_rows(world_size)
    model, on_cpu = fsdp2(copy.deepcopy(reference)), dist.new_group(backend="gloo")
    saving = checkpoint.async_save(
        model.state_dict(), checkpoint_id=shared_tmp_path, process_group=on_cpu
    )
    train(model, rows[rank].cuda())
    saving.result()
    state = model.state_dict()
    checkpoint.load(state, checkpoint_id=shared_tmp_path)
    loaded = {name: value.full_tensor().cpu() for name, value in state.items()}
    assert_close(loaded, dict(reference.state_dict()))


def test_attention_keeps_its_heads_sharded(world_size):
    torch.manual_seed(0)
    whole = torch.randn(2, 2 * world_size, 8, 8, requires_grad=True)
    mesh = init_device_mesh("cuda", (world_size,))
    sharded = distribute_tensor(whole.detach().cuda(), mesh, [Shard(1)]).requires_grad_()
    outputs = [F.scaled_dot_product_attention(each, each, each) for each in (sharded, whole)]
    for output in outputs:
        output.sum().backward()
    assert outputs[0].placements == (Shard(1),)
    assert_close(sharded.grad.full_tensor().cpu(), whole.grad, atol=1e-4, rtol=1e-4)


def test_each_shard_draws_its_own_numbers(world_size):
    torch.manual_seed(0)
    mesh = init_device_mesh("cuda", (world_size,))
    drawn = dist.tensor.rand(world_size, 8, device_mesh=mesh, placements=[Shard(0)])
    assert len(drawn.full_tensor().unique(dim=0)) == world_size


@pytest.mark.ranks(2, backend="threads", device="cuda")
@pytest.mark.parametrize("turn", ["first", "second, which may reuse the ranks"])
def test_each_thread_rank_has_its_own_stream_and_generator(rank, turn):
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.set_stream(side)
    torch.cuda.manual_seed_all(rank)
    dist.barrier()
    assert torch.cuda.current_stream() == side
    own = torch.Generator("cuda").manual_seed(rank)
    assert_close(torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=own))
