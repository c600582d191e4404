"""Compare sharded tensors with plain ones, which are the oracle."""

import contextlib
import itertools
import math
import os
import warnings

import torch
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw

# `tox -e tensor-ops` sets it each night. The default run takes a sample of the long sweeps.
SWEEP_ALL = bool(os.environ.get("SHARDWISE_SWEEP_ALL"))


@contextlib.contextmanager
def warnings_as(action):
    with warnings.catch_warnings():
        warnings.simplefilter(action)
        yield


def mesh_of(*shape):
    return init_device_mesh(torch.get_default_device().type, shape)


def counting(*shape, dtype=torch.float64):
    """Distinct whole numbers, whose sums are exact in any order."""
    return torch.arange(1, math.prod(shape) + 1).view(shape).to(dtype)


def seeded(*shape, seed=0):
    """Random values that are the same on every rank."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    return values.to(torch.get_default_device())


def choices(ndim):
    return [*map(sw.Shard, range(ndim)), sw.Replicate(), sw.Partial()]


def every_placement(ndim, mesh):
    return list(itertools.product(choices(ndim), repeat=mesh.ndim))


def piece_of(whole, mesh, placements):
    """This rank's piece, by `torch.chunk`. Every rank's addend of a pending sum is non-zero."""
    piece = whole
    for parts, position, placement in zip(
        mesh.shape, mesh.get_coordinate(), placements, strict=True
    ):
        if isinstance(placement, sw.Shard):
            chunks = piece.chunk(parts, placement.dim)
            empty = piece.narrow(placement.dim, 0, 0)
            piece = chunks[position] if position < len(chunks) else empty
        elif placement == sw.Partial():
            piece = piece - 3 * (parts - 1) if position == 0 else torch.full_like(piece, 3)
    return piece.clone()


def spread(whole, mesh, placements):
    """A leaf like `distribute`'s, but made by the oracle's own cutting."""
    piece = piece_of(whole.detach(), mesh, placements)
    sharded = sw.ShardedTensor.from_local(piece, mesh, placements, shape=whole.shape)
    return sharded.requires_grad_(whole.requires_grad)


def assert_matches(sharded, plain, mesh, **tolerance):
    """The whole tensor is right, and so is this rank's piece of it."""
    assert isinstance(sharded, sw.ShardedTensor)
    assert (sharded.shape, sharded.dtype) == (plain.shape, plain.dtype)
    with torch.no_grad():
        torch.testing.assert_close(sharded.full_tensor(), plain, equal_nan=True, **tolerance)
        if sw.Partial() not in sharded.placements:
            piece = piece_of(plain, mesh, sharded.placements)
            torch.testing.assert_close(sharded.to_local(), piece, equal_nan=True, **tolerance)
