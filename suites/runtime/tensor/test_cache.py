"""The cache of plans hits when it may, misses when it must, and stays bounded."""

import pytest
import torch

import shardwise as sw
from shardwise.tensor.cache import CAPACITY
from shardwise.tensor.grid import Grid
from suites.runtime.tensor.oracle import assert_matches, counting, mesh_of

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("on_the_gpu")]


def test_an_optimisers_new_scalars_neither_miss_nor_grow_the_cache(world_size):
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        mesh = mesh_of(world_size)
        weights = [sw.distribute(counting(n, 2), mesh, [sw.Shard(0)]) for n in (3, 5)]
        optimiser = torch.optim.AdamW([w.requires_grad_() for w in weights], **options)
        plans, counts = Grid.of(mesh).plans, []
        for step in range(6):
            optimiser.param_groups[0]["lr"] = 0.1 / (step + 1)
            for weight in weights:
                weight.grad = weight.detach() * float(step)
            optimiser.step()
            counts.append((plans.misses, len(plans.entries)))
        assert set(counts) == {counts[0]}


def test_options_count_by_value(world_size):
    mesh, whole = mesh_of(world_size), counting(4, 4)
    x = sw.distribute(whole, mesh, [sw.Shard(0)])
    for dim in (0, 1):
        for keepdim in (False, True):
            assert_matches(x.sum(dim, keepdim), whole.sum(dim, keepdim), mesh)
    for mode in (None, "floor"):
        assert_matches(
            x.long().div(3, rounding_mode=mode), whole.long().div(3, rounding_mode=mode), mesh
        )


@pytest.mark.ranks(1, only=True)
def test_the_cache_is_bounded():
    mesh, whole = mesh_of(1), counting(CAPACITY + 10)
    x = sw.distribute(whole, mesh, [sw.Replicate()])
    for index in range(len(whole)):
        x.select(0, index)
    assert len(Grid.of(mesh).plans.entries) == CAPACITY
    assert_matches(x.select(0, 0), whole[0], mesh)
