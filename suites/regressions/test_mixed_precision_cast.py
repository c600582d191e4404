"""A cast gives the dtype that was asked for, whatever was cast before it.

DTensor's propagation cache once left `dtype` out of the key of `_to_copy`, so the second cast of
a like tensor came back with the first cast's dtype.
"""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from shardwise.tensor.grid import Grid

pytestmark = pytest.mark.ranks(1, 2, 3, 4)

DTYPES = (torch.bfloat16, torch.float16, torch.float64)
PLACEMENTS = (sw.Shard(0), sw.Shard(1), sw.Replicate(), sw.Partial())


def new_mesh(device, world_size):
    """Each mesh has its own cache, so this one has seen no cast."""
    return init_device_mesh(device.type, (world_size,))


def plain_and_sharded(mesh, placement):
    """Equal leaves, with uneven and empty shards, and values that either half dtype must round."""
    plain = torch.arange(15.0, device=mesh.device_type).view(5, 3) * 257 + 1
    if placement == sw.Partial():
        # Addends that round in their own way, so a cast of each gives another sum.
        rank, others = mesh.get_local_rank(), mesh.size() - 1
        addend = plain - 4099 * others if rank == 0 else torch.full_like(plain, 4099)
        sharded = sw.ShardedTensor.from_local(addend, mesh, [placement])
    else:
        sharded = sw.distribute(plain, mesh, [placement])
    return plain.requires_grad_(), sharded.requires_grad_()


def assert_same(sharded, plain):
    assert sharded.dtype == plain.dtype, "the wrapper has another cast's dtype"
    assert sharded.to_local().dtype == plain.dtype, "the local tensor has another cast's dtype"
    torch.testing.assert_close(sharded.full_tensor(), plain, rtol=0, atol=0)


def assert_same_gradient(cast, expected, sharded, plain, mesh):
    upstream = (plain.detach() / 7).to(expected.dtype)
    sharded_upstream = sw.distribute(upstream, mesh, sharded.placements)
    (gradient,) = torch.autograd.grad(cast, sharded, sharded_upstream)
    assert_same(gradient, *torch.autograd.grad(expected, plain, upstream))


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_casts_in_every_order_match_the_plain_tensor(rank_device, world_size, placement):
    for order in itertools.permutations(DTYPES):
        mesh = new_mesh(rank_device, world_size)
        plain, sharded = plain_and_sharded(mesh, placement)
        for dtype in order:
            cast, expected = sharded.to(dtype), plain.to(dtype)
            assert_same(cast, expected)
            assert_same_gradient(cast, expected, sharded, plain, mesh)


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_a_repeated_cast_is_a_cache_hit_and_a_new_dtype_is_not(rank_device, world_size, placement):
    mesh = new_mesh(rank_device, world_size)
    _, sharded = plain_and_sharded(mesh, placement)
    _, like = plain_and_sharded(mesh, placement)
    plans = Grid.of(mesh).plans
    for dtype in DTYPES:
        before = plans.misses
        assert sharded.to(dtype).dtype == dtype, "the wrapper has another cast's dtype"
        assert plans.misses == before + 1
        assert like.to(dtype).dtype == dtype
        assert plans.misses == before + 1


def test_compiled_casts_match_the_plain_tensor(rank_device, world_size):
    """One graph holds every order and every placement, as a rank is slow to start compiling."""
    orders = list(itertools.permutations(DTYPES))
    placements = itertools.cycle(PLACEMENTS)
    pairs = [plain_and_sharded(new_mesh(rank_device, world_size), next(placements)) for _ in orders]

    def cast_all(tensors):
        casts = [x.to(dtype) for x, order in zip(tensors, orders, strict=True) for dtype in order]
        # Outputs are wrapped anew, so only the traced code sees the dtype that the cache gave.
        return casts, [cast.dtype for cast in casts]

    plains, shardeds = zip(*pairs, strict=True)
    casts, dtypes = torch.compile(cast_all, backend="aot_eager", fullgraph=True)(shardeds)
    expected, expected_dtypes = cast_all(plains)
    assert dtypes == expected_dtypes, "the wrapper has another cast's dtype"
    for cast, plain in zip(casts, expected, strict=True):
        assert_same(cast, plain)

    # Small integers, so that the order in which each leaf's three gradients add up is moot.
    weights = torch.arange(15.0, device=rank_device).view(5, 3)
    sum((cast.full_tensor() * weights).sum() for cast in casts).backward()
    sum((cast * weights).sum() for cast in expected).backward()
    for plain, sharded in pairs:
        assert_same(sharded.grad, plain.grad)
