"""Collectives on the simulated device, against the same ones on CPU tensors."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard, rand
from torch.nn.parallel import DistributedDataParallel

import rankwise
from suites.harness.fake.programs import GLOO_HAS_ALL_TO_ALL
from suites.upstream import training

pytestmark = pytest.mark.ranks(2, device="sim", backend="gloo", only=True)


def run_every_collective(device):
    """What each collective left on this rank, by name."""
    rank, group = dist.get_rank(), dist.group.WORLD
    peer = 1 - rank
    results = {}

    def mine(size=2):
        return torch.arange(float(size), device=device) + 10 * rank

    def out(name, *sizes):
        results[name] = [mine(size) for size in sizes]
        return results[name]

    dist.all_reduce(*out("all_reduce", 2))
    dist.all_reduce(*out("async", 2), dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(*out("broadcast", 2), src=1)
    dist.reduce(*out("reduce", 2), dst=0)
    dist.all_gather(out("all_gather", 2, 2), mine())
    dist.all_gather_into_tensor(*out("all_gather_into_tensor", 4), mine())
    dist.gather(mine(), out("gather", 2, 2) if rank == 0 else None, dst=0)
    dist.scatter(*out("scatter", 2), [mine(), -mine()] if rank == 1 else None, src=1)
    dist.reduce_scatter(*out("reduce_scatter", 2), [mine(), -mine()])
    dist.reduce_scatter_tensor(*out("reduce_scatter_tensor", 2), mine(4))
    dist.all_to_all_single(*out("all_to_all_single", 4), mine(4))
    if GLOO_HAS_ALL_TO_ALL:
        dist.all_to_all(out("all_to_all", 2, 2), [mine(), -mine()])
    group.allreduce_coalesced(out("allreduce_coalesced", 2, 3)).wait()
    if rank == 0:
        dist.send(mine(), peer)
    else:
        assert dist.recv(*out("recv_from_any", 2)) == peer
    swap = [dist.P2POp(dist.isend, mine(), peer), dist.P2POp(dist.irecv, *out("batch", 2), peer)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()

    results["future"] = dist.all_reduce(mine(), async_op=True).get_future().wait()
    results["functional"] = [
        functional.wait_tensor(tensor)
        for tensor in (
            functional.all_reduce(mine(), "sum", group),
            *functional.all_gather_into_tensor_coalesced([mine(), mine(3)], group),
            *functional.reduce_scatter_tensor_coalesced([mine(), mine(4)], "sum", [0, 0], group),
        )
    ]
    sparse = mine(3).to_sparse()
    dist.all_reduce(sparse)
    results["sparse"] = [sparse.to_dense()]
    results["objects"] = [None, None]
    dist.all_gather_object(results["objects"], mine())
    dist.barrier()
    dist.monitored_barrier()
    return results


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_collective_agrees_with_the_cpu_and_is_observed_once(rank_device):
    with rankwise.calls() as on_device:
        actual = run_every_collective(rank_device)
    with rankwise.calls() as on_host:
        expected = run_every_collective("cpu")

    assert {tensor.device for tensors in actual.values() for tensor in tensors} == {rank_device}
    torch.testing.assert_close(actual, expected, check_device=False)
    assert [line.split()[0] for line in str(on_device).splitlines()] == [
        line.split()[0] for line in str(on_host).splitlines()
    ]


def test_a_finished_collective_holds_no_bytes(rank_device):
    tensor = torch.ones(256, device=rank_device)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    dist.barrier()
    del tensor
    memory = rankwise.device_memory()
    assert (memory.current, memory.peak) == (0, 1024)


def test_dtensor_draws_apart_for_shards_and_alike_for_replicas(rank_device):
    mesh = init_device_mesh("sim", (2,))
    for placement, alike in ((Shard(0), False), (Replicate(), True)):
        torch.manual_seed(0)
        local = rand(8, device_mesh=mesh, placements=[placement]).to_local()
        drawn = [torch.empty_like(local) for _ in range(2)]
        dist.all_gather(drawn, local)
        assert torch.equal(*drawn) == alike


def test_ddp_averages_sparse_gradients(rank, rank_device):
    ddp = DistributedDataParallel(torch.nn.Embedding(3, 1, sparse=True, device=rank_device))
    ddp(torch.tensor([rank, 2], device=rank_device)).sum().backward()
    assert ddp.module.weight.grad.to_dense().tolist() == [[0.5], [0.5], [1]]


def test_ddp_finds_unused_parameters(rank, rank_device):
    model = torch.nn.Linear(1, 1, device=rank_device)
    model.unused = torch.nn.Parameter(torch.ones(1, device=rank_device))
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    ddp(torch.tensor([float(rank)], device=rank_device)).sum().backward()
    assert model.weight.grad.item() == 0.5
    assert model.unused.grad is None


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp1_trains_like_the_unsharded_model(rank, world_size, rank_device, offload):
    model = FullyShardedDataParallel(
        training.make_model("cpu"), device_id=rank_device, cpu_offload=CPUOffload(offload)
    )
    training.train(model, rank_device, [rank])

    assert {p.device.type for p in model.parameters()} == {"cpu" if offload else "sim"}
    training.assert_same_weights(model, training.unsharded(world_size))
