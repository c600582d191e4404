"""Into, out of and between placements, with the gradient of each."""

import copy
import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import rankwise
import shardwise as sw
from suites.runtime.tensor.oracle import (
    assert_matches,
    counting,
    every_placement,
    mesh_of,
    piece_of,
    seeded,
    spread,
)

pytestmark = pytest.mark.usefixtures("on_the_gpu")

EXACT = {"rtol": 0, "atol": 0}


def assert_holds(sharded, whole, mesh):
    """Each rank checks its own piece, so only a pending sum needs a collective."""
    assert (sharded.shape, sharded.dtype) == (whole.shape, whole.dtype)
    with torch.no_grad():
        if sw.Partial() in sharded.placements:
            assert torch.equal(sharded.full_tensor(), whole)
        else:
            assert torch.equal(sharded.to_local(), piece_of(whole, mesh, sharded.placements))


def assert_every_redistribution(mesh, shape):
    whole, upstream = counting(*shape).requires_grad_(), counting(*shape) * 10
    upstreams = {p: spread(upstream, mesh, p) for p in every_placement(len(shape), mesh)}
    for source in upstreams:
        x = spread(whole, mesh, source)
        assert_matches(x, whole, mesh, **EXACT)
        for target in upstreams:
            moved = x.redistribute(target)
            assert moved.placements == target
            assert_holds(moved, whole, mesh)
            (gradient,) = torch.autograd.grad(moved, x, upstreams[target])
            assert_holds(gradient, upstream, mesh)


@pytest.mark.ranks(1, 2, 5)
def test_every_redistribution_of_even_uneven_and_empty_shards(world_size):
    for shape in [(world_size, 2 * world_size), (7, 1), (0, 3), ()]:
        assert_every_redistribution(mesh_of(world_size), shape)


@pytest.mark.ranks(4, only=True)
def test_every_redistribution_on_a_two_dimensional_mesh():
    assert_every_redistribution(mesh_of(2, 2), (5, 3))


@pytest.mark.ranks(4, only=True)
def test_pieces_follow_the_mesh_and_not_the_rank_numbers(rank):
    mesh = DeviceMesh(torch.get_default_device().type, [[3, 0], [1, 2]])
    whole = counting(7, 3)
    x = sw.distribute(whole * (rank == 3), mesh, [sw.Shard(0), sw.Shard(0)])
    assert_matches(x, whole, mesh)
    assert_matches(x.redistribute([sw.Shard(0), sw.Shard(1)]), whole, mesh)
    pending = spread(whole, mesh, [sw.Partial(), sw.Partial()])
    assert_matches(pending.redistribute([sw.Shard(1), sw.Shard(0)]), whole, mesh)


@pytest.mark.ranks(4, only=True)
def test_each_slice_of_a_mesh_holds_a_tensor_of_its_own(rank):
    mesh = init_device_mesh(torch.get_default_device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    x = sw.distribute(counting(3) + rank, mesh["tp"], [sw.Shard(0)])
    y = sw.distribute(counting(3), mesh["tp"], [sw.Replicate()])
    assert_matches(x - y, torch.full((3,), rank // 2 * 2, dtype=torch.float64), mesh["tp"])


@pytest.mark.ranks(1, 4)
def test_distribute_copies_rank_zeros_values(rank, world_size):
    rows = 2 - world_size % 2
    for mesh in [mesh_of(world_size), mesh_of(rows, world_size // rows)]:
        for placements in every_placement(2, mesh):
            source = (counting(3, 5) + 100 * rank).t()
            x = sw.distribute(source, mesh, placements)
            source.zero_()
            assert x.placements == placements
            assert_matches(x, counting(3, 5).t(), mesh)


@pytest.mark.ranks(3)
def test_dtypes_that_backends_cannot_carry(world_size):
    mesh = mesh_of(world_size)
    for dtype in (torch.bool, torch.int16, torch.complex64, torch.bfloat16):
        whole = (counting(4, 1) % 3).to(dtype)
        x = sw.distribute(whole, mesh, [sw.Shard(0)])
        assert_matches(x.redistribute([sw.Shard(-1)]), whole, mesh, **EXACT)
        assert_matches(x.sum(0, dtype=dtype), whole.sum(0, dtype=dtype), mesh, **EXACT)


@pytest.mark.ranks(1, 3)
def test_from_local_and_to_local_pass_each_piece_its_gradient(world_size):
    mesh, whole, upstream = mesh_of(world_size), counting(4, 2), counting(4, 2) * 10
    for placements in every_placement(2, mesh):
        settled = [sw.Replicate()] if placements == (sw.Partial(),) else placements
        local = piece_of(whole, mesh, placements).requires_grad_()
        x = sw.ShardedTensor.from_local(local, mesh, placements, shape=whole.shape)
        (x.full_tensor() * upstream).sum().backward()
        torch.testing.assert_close(local.grad, piece_of(upstream, mesh, settled))

        leaf = spread(whole.clone().requires_grad_(), mesh, placements)
        (leaf.to_local() * piece_of(upstream, mesh, settled)).sum().backward()
        assert_matches(leaf.grad, upstream, mesh)


@pytest.mark.ranks(1, 3)
def test_ranks_with_losses_of_their_own_minimise_the_mean(rank, world_size):
    mesh, batches = mesh_of(world_size), seeded(world_size, 4, 2)
    plain = counting(4, 2).requires_grad_()
    (plain * batches).square().sum((1, 2)).mean().backward()
    for placements in every_placement(2, mesh):
        x = spread(plain, mesh, placements)
        (x.full_tensor() * batches[rank]).square().sum().backward()
        assert_matches(x.grad, plain.grad, mesh)


@pytest.mark.ranks(3)
def test_second_derivatives(world_size):
    mesh, plain = mesh_of(world_size), counting(4, 2).requires_grad_()
    x = spread(plain, mesh, [sw.Shard(0)])
    for leaf, whole in [(plain, plain), (x, x.redistribute([sw.Shard(1)]).full_tensor())]:
        (first,) = torch.autograd.grad(whole.pow(3).sum(), leaf, create_graph=True)
        first.square().sum().backward()
    assert_matches(x.grad, plain.grad, mesh)


@pytest.mark.ranks(2, device="cpu")
def test_one_rank_may_print_alone(rank, world_size):
    x = sw.distribute(counting(3, 2), mesh_of(world_size), [sw.Shard(-1)])
    if rank == 0:
        assert_expected_inline(
            repr(x),
            """ShardedTensor(shape=(3, 2), dtype=torch.float64, device='cpu', placements=[Shard(1)])""",
        )


@pytest.mark.ranks(2)
def test_a_cut_communicates_nothing(world_size):
    x = sw.distribute(counting(4, 2), mesh_of(world_size), [sw.Replicate()])
    with rankwise.calls() as calls:
        x.redistribute([sw.Shard(0)]).to_local()
        x.redistribute([sw.Partial()])
    assert str(calls) == ""


@pytest.mark.ranks(2)
def test_a_deep_copy_is_independent_and_the_mesh_still_pickles(world_size):
    mesh = mesh_of(world_size)
    x = torch.nn.Parameter(sw.distribute(counting(3), mesh, [sw.Shard(0)]))
    twin = copy.deepcopy(x)
    x.data.zero_()
    assert_matches(twin, counting(3), mesh)
    assert isinstance(twin, torch.nn.Parameter)
    assert pickle.loads(pickle.dumps(mesh)) == mesh


@pytest.mark.ranks(3, device="accelerator")
def test_pieces_on_an_accelerator(rank_device, world_size):
    mesh = init_device_mesh(rank_device.type, (world_size,))
    x = sw.distribute(counting(4, 2).cpu(), mesh, [sw.Shard(0)]).requires_grad_()
    gram = (x.t() @ x).redistribute([sw.Shard(1)])
    gram.sum().backward()
    plain = counting(4, 2).cpu().requires_grad_()
    (plain.t() @ plain).sum().backward()
    assert gram.device.type == gram.to_local().device.type == rank_device.type
    torch.testing.assert_close(gram.full_tensor().cpu(), plain.t() @ plain)
    torch.testing.assert_close(x.grad.full_tensor().cpu(), plain.grad)
    assert x.cpu().device == x.cpu().to_local().device == torch.device("cpu")
