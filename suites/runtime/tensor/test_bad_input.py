"""Bad input raises a clear error on every rank, hangs none, and changes nothing."""

import operator
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.distributed.device_mesh import DeviceMesh

import rankwise
import shardwise as sw
from suites.runtime.tensor.oracle import assert_matches, counting, every_placement, mesh_of, spread

pytestmark = [pytest.mark.ranks(2, only=True), pytest.mark.usefixtures("on_the_gpu")]

ROWS = [sw.Shard(0)]


def errors(*calls):
    lines = []
    for call in calls:
        with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
            call()
        lines.append(f"{caught.typename}: {caught.value}")
    return "\n".join(lines)


def test_bad_placements():
    mesh, whole = mesh_of(2), counting(3, 2)
    x = sw.distribute(whole, mesh, ROWS)
    text = errors(
        lambda: sw.distribute(whole, mesh, [sw.Shard(2)]),
        lambda: sw.ShardedTensor.from_local(whole, mesh, [sw.Shard(-3)]),
        lambda: x.sum().redistribute(ROWS),
        lambda: x.redistribute(ROWS * 2),
        lambda: x.redistribute(sw.Shard(0)),
        lambda: x.redistribute([sw.Replicate]),
        lambda: (x > 1).redistribute([sw.Partial()]),
        lambda: sw.Shard("0"),
    )
    assert_expected_inline(
        text,
        """\
ValueError: Shard(2) names no dimension of a tensor of shape (3, 2). Use a dimension from -2 to 1.
ValueError: Shard(-3) names no dimension of a tensor of shape (3, 2). Use a dimension from -2 to 1.
ValueError: Shard(0) names no dimension of a tensor of shape (). Use Replicate().
ValueError: Got the placements [Shard(0), Shard(0)] for a 1-D mesh. Pass exactly one for each dimension of the mesh.
TypeError: Got Shard(0) for placements. Pass a list of shardwise's Shard(dim), Replicate() or Partial(), one for each dimension of the mesh.
TypeError: Got [<class 'shardwise.tensor.placements.Replicate'>] for placements. Pass a list of shardwise's Shard(dim), Replicate() or Partial(), one for each dimension of the mesh.
ValueError: Partial() is a pending sum, and a sum of torch.bool is not one. Cast the tensor to an integer dtype first.
TypeError: Shard takes the index of a tensor dimension, but got '0'. Pass an int, as in Shard(0).""",
    )
    assert_matches(x, whole, mesh)


@pytest.mark.ranks(2, only=True, device="cpu")  # a message names the device
def test_bad_tensors_and_meshes():
    mesh, whole = mesh_of(2), counting(3, 2)
    x = sw.distribute(whole, mesh, ROWS)
    elsewhere = sw.distribute(whole, mesh_of(1, 2), [sw.Replicate(), sw.Shard(0)])
    text = errors(
        lambda: x.add_(elsewhere),
        lambda: sw.distribute(whole, 2, ROWS),
        lambda: sw.distribute(x, mesh, ROWS),
        lambda: sw.distribute([1, 2], mesh, ROWS),
        lambda: sw.distribute(whole.clone().requires_grad_() * 2, mesh, ROWS),
        lambda: sw.ShardedTensor.from_local(whole, mesh, ROWS, shape=(6,)),
        lambda: sw.ShardedTensor(whole),
    )
    assert_expected_inline(
        text,
        """\
ValueError: aten.add_.Tensor got tensors on different meshes: DeviceMesh('cpu', [0, 1]) and DeviceMesh('cpu', [[0, 1]]). Move one with distribute(tensor.full_tensor(), mesh, placements).
TypeError: Got 2 for the mesh. Pass a DeviceMesh, such as torch.distributed.init_device_mesh("cpu", (world_size,)).
TypeError: distribute got a ShardedTensor. To move one, use its redistribute().
TypeError: distribute got a list. Pass a torch.Tensor.
ValueError: distribute makes a new leaf, so no gradient would reach the ops that computed this tensor. Pass tensor.detach(), or keep the graph with ShardedTensor.from_local.
ValueError: Got shape=(6,) for a piece of shape (3, 2). Pass the whole tensor's 2 lengths.
TypeError: Make a ShardedTensor with distribute() or ShardedTensor.from_local().""",
    )
    assert_matches(x, whole, mesh)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_ops_that_cannot_work():
    mesh, whole = mesh_of(2), counting(3, 2)
    x = sw.distribute(whole, mesh, ROWS)
    # Its pieces have the shapes of x's on rank 0, so only the whole shapes show the mistake.
    longer = sw.distribute(counting(4, 2), mesh, ROWS)
    for op in (torch.add, torch.Tensor.add_, torch.matmul):
        assert errors(partial(op, x, longer)) == errors(partial(op, whole, counting(4, 2)))
    text = errors(
        lambda: torch.neg(longer, out=x),
        lambda: x.resize_(2, 3),
        lambda: x.expand(2, 3, 2)[:, 0].zero_(),
        lambda: setattr(x, "data", whole),
        lambda: pickle.dumps(x),
    )
    assert_expected_inline(
        text,
        """\
ValueError: The result has shape (4, 2), but out= is a ShardedTensor of shape (3, 2), which cannot be resized. Pass one of the result's shape, or leave out= off.
NotImplementedError: aten.resize_.default changes a tensor's memory, and a ShardedTensor's is spread over the ranks. Make a new tensor instead.
RuntimeError: Cannot write through this view: it was gathered from an expanded ShardedTensor, whose elements share memory. Call clone() after expand().
TypeError: Cannot set a ShardedTensor's data to a Tensor. Assign a ShardedTensor, or use copy_().
TypeError: A ShardedTensor cannot be pickled, as it belongs to running ranks. Save its full_tensor() or to_local().""",
    )
    assert_matches(x, whole, mesh)


@pytest.mark.ranks(2, only=True, check=False)
def test_a_raw_collective_is_refused():
    x = sw.distribute(counting(4), mesh_of(2), ROWS)
    with pytest.raises(TypeError, match="pass its to_local"):
        dist.all_reduce(x)


def test_ranks_that_disagree(rank):
    mesh = mesh_of(2)
    text = errors(
        lambda: sw.distribute(counting(3 + rank), mesh, ROWS),
        lambda: sw.distribute(counting(2, 2), mesh, [sw.Shard(rank)]),
        lambda: sw.ShardedTensor.from_local(counting(2 - rank), mesh, ROWS),
    )
    assert_expected_inline(
        text,
        """\
ValueError: Ranks disagree on the whole tensor: rank 0 has torch.float64 of shape (3,) as [Shard(0)]; rank 1 has torch.float64 of shape (4,) as [Shard(0)]. Pass the same shape, dtype and placements on every rank.
ValueError: Ranks disagree on the whole tensor: rank 0 has torch.float64 of shape (2, 2) as [Shard(0)]; rank 1 has torch.float64 of shape (2, 2) as [Shard(1)]. Pass the same shape, dtype and placements on every rank.
ValueError: Ranks disagree on the whole tensor: rank 0 has torch.float64 of shape (4,) as [Shard(0)]; rank 1 has torch.float64 of shape (2,) as [Shard(0)]. Pass the same dtype and placements on every rank, and shape= for uneven shards.""",
    )


@pytest.mark.ranks(4, only=True)
def test_one_ranks_mistake_is_an_error_on_the_whole_mesh(rank):
    mesh, placements = mesh_of(2, 2), [sw.Shard(0), sw.Replicate()]
    with pytest.raises(ValueError, match=r"a piece of shape \(2,\), but it passed \(1,\)"):
        sw.ShardedTensor.from_local(counting(1 if rank == 3 else 2), mesh, placements, shape=(4,))
    assert_matches(sw.distribute(counting(4), mesh, placements), counting(4), mesh)


@pytest.mark.ranks(4, only=True, device="cpu")  # CUDA raises for none of these
@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=str)
def test_a_bad_value_on_one_rank_raises_on_all(mesh_shape):
    """Three elements leave a rank with none, which meets no bad value even in a replicated one."""
    mesh, whole = mesh_of(*mesh_shape), torch.tensor([1, 0, 2])
    divisions = [operator.floordiv, operator.imod, torch.fmod]
    divisions.append(partial(torch.div, rounding_mode="trunc"))
    for placements in every_placement(1, mesh):
        x = spread(whole, mesh, placements)
        for divide in divisions:
            for divisor in (x, whole, 0):
                with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                    divide(x.clone(), divisor)
            assert_matches(divide(x.clone(), x + 1), divide(whole.clone(), whole + 1), mesh)
        with pytest.raises(IndexError, match="out of range"):
            F.embedding(x, counting(2, 3))
    for placements in every_placement(2, mesh):
        with pytest.raises(IndexError, match="out of range"):
            F.embedding(whole, spread(counting(2, 3), mesh, placements))


def test_values_that_every_rank_sees_are_checked_without_communicating():
    mesh = mesh_of(2)
    x = spread(counting(4, 2), mesh, [sw.Shard(1)])
    with rankwise.calls() as calls:
        F.embedding(torch.tensor([3, 0]), x)
        x.long() // 2
        x // x
    assert str(calls) == ""


def test_a_plain_tensor_refuses_a_sharded_one_as_its_data():
    mesh, whole = mesh_of(2), counting(3, 2)
    x = sw.distribute(-whole, mesh, ROWS)
    for mode in (torch.enable_grad, torch.inference_mode):
        for plain in (whole.clone(), torch.nn.Parameter(whole.clone())):
            with mode(), pytest.raises(RuntimeError, match="incompatible tensor type"):
                plain.data = x
            assert plain.tolist() == whole.tolist()


def test_a_rank_outside_the_mesh(rank):
    mesh = DeviceMesh("cpu", [0])
    if rank == 0:
        assert_matches(sw.distribute(counting(2), mesh, ROWS), counting(2), mesh)
    else:
        with pytest.raises(ValueError, match="Rank 1 is not in DeviceMesh"):
            sw.distribute(counting(2), mesh, ROWS)


def test_methods_that_read_raw_memory_raise_and_do_not_crash(world_size):
    x = sw.distribute(torch.ones(4), mesh_of(world_size), [sw.Shard(0)])
    for use in (
        torch.from_dlpack,
        lambda x: x.numpy(),
        lambda x: x.apply_(abs),
        lambda x: x.map_(x, max),
        lambda x: x.map2_(x, x, max),
        lambda x: x.share_memory_(),
    ):
        with pytest.raises(TypeError, match=r"full_tensor\(\) or to_local\(\)"):
            use(x)
