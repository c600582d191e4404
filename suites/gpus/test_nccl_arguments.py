"""What NCCL refuses, and what it takes that gloo does not. Expected values are computed on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from rankwise.devices.gpus import are_virtual
from suites.gpus.backends import NCCL

pytestmark = [
    pytest.mark.ranks(2, backend=NCCL),
    pytest.mark.filterwarnings("ignore:.*is deprecated"),
]


def data(rank, *shape, dtype=torch.float32):
    """Values that differ by rank and by place, and that every dtype holds exactly."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) + 3 * rank) % 7).reshape(shape).to(dtype)


def total(size, *shape):
    return sum(data(rank, *shape) for rank in range(size))


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, device="cuda").to(dtype)


def check(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected)


def test_a_group_of_nccl_alone():
    group = dist.new_group(backend="nccl")
    assert dist.is_nccl_available()
    assert dist.get_backend(group) == "nccl"
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2), group=group)
    with pytest.raises(ValueError, match="GLOO"):
        dist.monitored_barrier(group)


def test_refusals(world_size):
    def reduce(dtype, op=ReduceOp.SUM):
        dist.all_reduce(zeros(2, dtype=dtype), op)

    def each(*shape):
        return [zeros(*shape) for _ in range(world_size)]

    group, turned, whole = dist.group.WORLD, zeros(2, 3).T, zeros(2 * world_size, 3)
    peer = (dist.get_rank() + 1) % world_size
    rows = [
        (ValueError, "CUDA and dense", lambda: dist.broadcast(zeros(2).to_sparse(), 0)),
        (TypeError, "not supported for NCCL", lambda: reduce(torch.int16)),
        (RuntimeError, "Unsupported Float8", lambda: reduce(torch.float8_e5m2fnuz)),
        (ValueError, "BAND with NCCL", lambda: reduce(torch.int32, ReduceOp.BAND)),
        (ValueError, "BXOR with NCCL", lambda: reduce(torch.int32, ReduceOp.BXOR)),
        (TypeError, "AVG with boolean", lambda: reduce(torch.bool, ReduceOp.AVG)),
        (TypeError, "PreMulSum", lambda: reduce(torch.int32, dist._make_nccl_premul_sum(2.0))),
        (ValueError, "complex", lambda: reduce(torch.complex64, ReduceOp.MAX)),
        (ValueError, "contiguous", lambda: dist.all_reduce(turned)),
        (ValueError, "contiguous", lambda: dist.broadcast(turned, 0)),
        (ValueError, "contiguous", lambda: dist.reduce(turned, 0)),
        (ValueError, "contiguous", lambda: dist.all_gather(each(3, 2), turned)),
        (ValueError, "contiguous", lambda: dist.reduce_scatter(turned, each(3, 2))),
        (ValueError, "contiguous", lambda: dist.all_gather_into_tensor(whole, turned)),
        (ValueError, "contiguous", lambda: dist.all_gather_into_tensor(whole.T, zeros(6))),
        (ValueError, "contiguous", lambda: dist.all_to_all_single(whole.T, whole)),
        (ValueError, "contiguous", lambda: dist.all_to_all([turned] * world_size, each(3, 2))),
        (ValueError, "non-overlapping and dense", lambda: dist.send(zeros(4)[::2], peer)),
        (TypeError, "same type", lambda: dist.all_gather_into_tensor(whole.half(), zeros(6))),
        (ValueError, "world_size times", lambda: dist.all_gather_into_tensor(whole, zeros(5))),
        (ValueError, "times world size", lambda: dist.reduce_scatter_tensor(zeros(5), whole)),
        (RuntimeError, "recvAnysource", lambda: dist.recv(zeros(2))),
        (
            RuntimeError,
            "coalesced",
            lambda: group.allgather_coalesced([[t] for t in each(2)], [zeros(2)]),
        ),
        (RuntimeError, "one tensor only", lambda: group.allreduce([zeros(2), zeros(2)])),
        (TypeError, "identical type", lambda: group.allreduce_coalesced([whole, whole.half()])),
    ]
    for error, words, call in rows:
        with pytest.raises(error, match=words):
            call()
    dist.all_reduce(whole)  # none of those took a place in the order


def test_gather_and_scatter_refuse_uneven_lists(rank, world_size):
    uneven = [zeros(3 + peer) for peer in range(world_size)]
    if rank == 0:
        with pytest.raises(ValueError, match="invalid tensor size"):
            dist.gather(zeros(2), uneven, dst=0)
        with pytest.raises(ValueError, match="invalid tensor size"):
            dist.scatter(zeros(2), uneven, src=0)


@pytest.mark.skipif(not are_virtual(), reason="real NCCL takes these, and gives wrong values")
def test_what_nccl_would_get_wrong_is_refused(rank, world_size):
    gaps, turned = zeros(4)[::2], zeros(3, 2 * world_size).T
    for call in (
        lambda: dist.reduce_scatter_tensor(gaps, zeros(2 * world_size)),
        lambda: dist.reduce_scatter_tensor(zeros(2, 3), turned),
        lambda: dist.scatter(gaps, [zeros(2)] * world_size if rank == 0 else None, src=0),
        lambda: dist.group.WORLD.allgather_into_tensor_coalesced([zeros(2 * world_size)], [gaps]),
    ):
        with pytest.raises(ValueError, match="would give wrong values"):
            call()


@pytest.mark.ranks(2, backend=NCCL, only=True)
def test_float8_is_reduced_only_from_sm90_on():
    tensor = torch.ones(16, device="cuda").to(torch.float8_e4m3fn)
    if torch.cuda.get_device_capability() < (9, 0):
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(tensor)
    else:
        dist.all_reduce(tensor)
        check(tensor.float(), torch.full((16,), 2.0))


def test_every_dtype_travels(rank, world_size):
    names = "int8 uint8 int32 int64 bool half bfloat16 float double complex64 float8_e5m2fnuz"
    for dtype in (getattr(torch, name) for name in names.split()):
        tensor = data(rank, 5, dtype=dtype).cuda()
        dist.broadcast(tensor, world_size - 1)
        assert tensor.tolist() == data(world_size - 1, 5, dtype=dtype).tolist()


@pytest.mark.ranks(1, 3, backend=NCCL)
def test_reductions(rank, world_size):
    values = torch.stack([data(each, 5) for each in range(world_size)])
    rows = [
        (ReduceOp.SUM, torch.bfloat16, values.sum(0)),
        (ReduceOp.SUM, torch.bool, values.any(0)),
        (ReduceOp.PRODUCT, torch.int64, values.prod(0)),
        (ReduceOp.MIN, torch.uint8, values.amin(0)),
        (ReduceOp.MAX, torch.half, values.amax(0)),
        (ReduceOp.AVG, torch.float32, values.mean(0)),
        (ReduceOp.AVG, torch.int32, values.sum(0) // world_size),
        (ReduceOp.AVG, torch.complex64, values.mean(0)),
        (
            dist._make_nccl_premul_sum(rank + 1.0),
            torch.float32,
            torch.arange(1.0, world_size + 1) @ values,
        ),
    ]
    for op, dtype, expected in rows:
        tensor = data(rank, 5, dtype=dtype).cuda()
        dist.all_reduce(tensor, op)
        check(tensor, expected.to(dtype))


@pytest.mark.ranks(1, 3, backend=NCCL)
def test_rooted_calls(rank, world_size):
    root, everyone = world_size - 1, range(world_size)
    tensor = data(rank, 2, 3).cuda()
    dist.reduce(tensor, root)
    check(tensor, total(world_size, 2, 3) if rank == root else data(rank, 2, 3))
    parts = [zeros(2, 3) for _ in everyone] if rank == root else None
    dist.gather(data(rank, 2, 3).cuda(), parts, dst=root)
    dist.scatter(tensor, parts and parts[::-1], src=root)
    check(tensor, data(root - rank, 2, 3))


def test_channels_last_is_contiguous(rank, world_size):
    tensor = data(rank, 2, 3, 4, 5).cuda().contiguous(memory_format=torch.channels_last)
    dist.all_reduce(tensor)
    check(tensor, total(world_size, 2, 3, 4, 5))


@pytest.mark.ranks(2, backend=NCCL, only=True)
def test_a_transposed_message_travels_as_it_lies(rank):
    if rank == 0:
        dist.send(data(0, 2, 3).cuda().T, 1)
    else:
        dist.recv(tensor := zeros(2, 3), 0)
        check(tensor, data(0, 2, 3))


def test_coalesced_calls(rank, world_size):
    tensors = [data(rank, 2, 3).cuda().T, data(rank, 4).cuda()]
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    check(tensors[0].T, total(world_size, 2, 3))
    check(tensors[1], total(world_size, 4))
    wholes = [zeros(world_size * count) for count in (1, 2)]
    with dist._coalescing_manager(device=torch.device("cuda", torch.cuda.current_device())):
        for count, whole in enumerate(wholes, 1):
            dist.all_gather_into_tensor(whole, data(rank, count).cuda())
    check(wholes[1], torch.cat([data(each, 2) for each in range(world_size)]))


def test_shapes_do_not_matter(rank, world_size):
    stacked, scalars = zeros(world_size, 2, 3), zeros(world_size)
    dist.all_gather_into_tensor(stacked, data(rank, 2, 3).cuda())
    check(stacked, torch.stack([data(each, 2, 3) for each in range(world_size)]))
    dist.all_gather_into_tensor(scalars, torch.tensor(float(rank), device="cuda"))
    dist.reduce_scatter_tensor(scalar := zeros(), scalars)
    assert scalar.item() == rank * world_size
    tensor = data(rank, 6).cuda().view((2, 3) if rank else (6,))
    dist.all_reduce(tensor)
    check(tensor.flatten(), total(world_size, 6))


@pytest.mark.ranks(3, backend=NCCL)
def test_lists_may_be_uneven(rank, world_size):
    everyone = range(world_size)
    gathered = [zeros(each) for each in everyone]
    dist.all_gather(gathered, data(rank, rank).cuda())
    check(torch.cat(gathered), torch.cat([data(each, each) for each in everyone]))
    dist.reduce_scatter(mine := zeros(rank + 1), [data(rank, each + 1).cuda() for each in everyone])
    check(mine, total(world_size, rank + 1))
    expected = torch.cat([data(each, rank + each) for each in everyone])
    given = [data(rank, rank + each).cuda() for each in everyone]
    dist.all_to_all(taken := [zeros(rank + each) for each in everyone], given)
    check(torch.cat(taken), expected)
    splits = [rank + each for each in everyone]
    dist.all_to_all_single(flat := zeros(sum(splits)), torch.cat(given), splits, splits)
    check(flat, expected)


def test_an_empty_collective_is_dropped(rank, world_size):
    tensor = data(rank, 2).cuda()
    dist.all_reduce(tensor)
    if rank == 0:
        dist.all_reduce(zeros(0))
    check(tensor, total(world_size, 2))


def test_the_future_of_an_all_gather_holds_its_parts_stacked(rank, world_size):
    parts = [zeros(3) for _ in range(world_size)]
    (stacked,) = dist.all_gather(parts, zeros(3) + rank, async_op=True).get_future().wait()
    expected = [[peer] * 3 for peer in range(world_size)]
    assert stacked.tolist() == [part.tolist() for part in parts] == expected


def test_a_large_tensor(rank, world_size):
    tensor = data(rank, 3_000_000).cuda()
    dist.all_reduce(tensor)
    assert tensor.cpu().equal(total(world_size, 3_000_000))


@pytest.mark.ranks(2, backend=NCCL, init=False, only=True)
def test_two_ranks_on_one_gpu_are_refused():
    dist.init_process_group("nccl")
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(zeros(2))


@pytest.mark.ranks(2, backend=NCCL, init=False, only=True)
def test_a_bound_group_refuses_another_gpu(rank):
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    with pytest.raises(dist.DistBackendError, match="constrained to"):
        dist.all_reduce(torch.ones(2, device=f"cuda:{1 - rank}"))
