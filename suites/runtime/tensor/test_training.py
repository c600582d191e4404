"""A tensor-parallel transformer block, and torch's optimisers, train as the unsharded ones do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import rankwise
import shardwise as sw
from suites.runtime.tensor.oracle import (
    assert_matches,
    every_placement,
    mesh_of,
    seeded,
    spread,
    warnings_as,
)

pytestmark = pytest.mark.usefixtures("on_the_gpu")

WIDTH, HEADS = 8, 4


class Block(nn.Module):
    def __init__(self, fused_attention=True):
        super().__init__()
        self.fused_attention = fused_attention
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normal = self.norm1(x)
        q, k, v = (
            layer(normal).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if self.fused_attention:
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            heads = (q @ k.mT).masked_fill(future, float("-inf")).softmax(-1) @ v
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def plain_and_parallel(mesh, **options):
    """Megatron's plan, on the mesh's last dimension."""
    torch.manual_seed(0)
    plain = Block(**options).double()
    parallel = copy.deepcopy(plain)
    for name, layer in parallel.named_children():
        for kind, parameter in layer.named_parameters():
            placement = sw.Replicate()
            if name in ("query", "key", "value", "up"):
                placement = sw.Shard(0)
            elif name in ("mix", "down") and kind == "weight":
                placement = sw.Shard(1)
            placements = [sw.Replicate()] * (mesh.ndim - 1) + [placement]
            setattr(layer, kind, nn.Parameter(sw.distribute(parameter, mesh, placements)))
    return plain, parallel


def assert_trains_alike(mesh, batch_placements, **options):
    plain, parallel = plain_and_parallel(mesh, **options)
    optimisers = [torch.optim.AdamW(m.parameters(), lr=0.01, eps=1e-4) for m in (plain, parallel)]
    for step in range(2):
        batch, losses = seeded(2, 3, WIDTH, seed=step), []
        batches = [batch, sw.distribute(batch, mesh, batch_placements)]
        for model, optimiser, x in zip((plain, parallel), optimisers, batches, strict=True):
            with warnings_as("error"):  # every op has a rule
                optimiser.zero_grad()
                losses.append(F.mse_loss(model(x), x.sin()))
                losses[-1].backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimiser.step()
        assert_matches(losses[1], losses[0], mesh)
    for sharded, expected in zip(parallel.parameters(), plain.parameters(), strict=True):
        assert_matches(sharded, expected, mesh)
        assert_matches(sharded.grad, expected.grad, mesh)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("fused_attention", [True, False])
def test_a_tensor_parallel_block_trains_like_the_unsharded_one(world_size, fused_attention):
    assert_trains_alike(mesh_of(world_size), [sw.Replicate()], fused_attention=fused_attention)


@pytest.mark.ranks(4, only=True)
def test_data_and_tensor_parallelism_together():
    assert_trains_alike(mesh_of(2, 2), [sw.Shard(0), sw.Replicate()])


@pytest.mark.ranks(2, only=True, device="cpu")
def test_the_block_communicates_only_sums_of_activations():
    mesh = mesh_of(2)
    _, parallel = plain_and_parallel(mesh)
    x = sw.distribute(seeded(2, 3, WIDTH), mesh, [sw.Replicate()])
    with rankwise.calls() as forward:
        output = parallel(x)
    with rankwise.calls() as backward:
        output.square().sum().backward()
    assert_expected_inline(
        str(forward),
        """\
all_reduce SUM float64[48]
all_reduce SUM float64[48]""",
    )
    assert_expected_inline(
        str(backward),
        """\
all_reduce SUM float64[48]
all_reduce SUM float64[48]""",
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("way", ["for-loop", "foreach", "fused"])
def test_optimisers_take_gradients_of_any_placement(world_size, way):
    mesh = mesh_of(world_size)
    pairs = [(p, g) for p in every_placement(2, mesh) for g in every_placement(2, mesh)][::3]
    options = {"fused": True} if way == "fused" else {"foreach": way == "foreach"}
    kinds = [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.Adagrad, {}),
    ]
    for kind, settings in kinds:
        plains = [seeded(4, 2, seed=n).requires_grad_() for n in range(len(pairs))]
        shardeds = [spread(w, mesh, p) for w, (p, _) in zip(plains, pairs, strict=True)]
        optimisers = [
            kind(weights, lr=0.1, weight_decay=0.1, **settings, **options)
            for weights in (plains, shardeds)
        ]
        for _ in range(2):
            for plain, sharded, (_, placements) in zip(plains, shardeds, pairs, strict=True):
                plain.grad = plain.detach().sin()
                sharded.grad = spread(plain.grad, mesh, placements)
            with warnings_as("error"):
                for optimiser in optimisers:
                    optimiser.step()
        for plain, sharded, (placements, _) in zip(plains, shardeds, pairs, strict=True):
            assert sharded.placements == placements
            assert_matches(sharded, plain, mesh)


@pytest.mark.ranks(2)
def test_ranks_agree_on_a_gradient_that_one_of_them_holds_on_to(rank, world_size):
    """Autograd copies a gradient that is referred to, if only by garbage, and else takes it."""
    mesh, batch, held = mesh_of(world_size), seeded(4, 3), []
    weight = sw.distribute(seeded(3), mesh, [sw.Replicate()]).requires_grad_()
    weight.register_hook(lambda grad: held.append(grad if rank == 0 else None))
    x = sw.distribute(batch, mesh, [sw.Shard(0)])
    with rankwise.calls() as calls:
        (x * weight).sum().backward()
    assert str(calls) == ""
    assert_matches(weight.grad, batch.sum(0), mesh)
