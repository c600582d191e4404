"""Drawn models, options and steps, against the unsharded program."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankwise
import shardwise as sw
from suites.runtime.params.twins import STRATEGIES, Twins, line

EACH = 5  # programs at each rank count


@dataclass(frozen=True)
class Layer:
    hidden: int
    sharded: bool
    sharded_inside: bool
    frozen: bool
    tied_to_first: bool
    odd_ranks_skip_gain: bool
    recompute: str | None


@dataclass(frozen=True)
class Program:
    width: int
    layers: list[Layer]
    order: list[int]  # layers may run twice, or never
    on_mesh: bool
    strategy: str
    offload: bool
    on_device: bool
    deferred: list[bool]
    max_norm: float | None


LAYERS = st.builds(
    Layer, st.integers(1, 7), recompute=st.sampled_from([None, None, "reentrant", "plain"])
)
PROGRAMS = st.builds(
    Program,
    width=st.integers(1, 6),
    layers=st.lists(LAYERS, min_size=1, max_size=4),
    order=st.lists(st.integers(0, 3), min_size=1, max_size=5),
    strategy=st.sampled_from(STRATEGIES),
    deferred=st.lists(st.booleans(), max_size=2),
    max_norm=st.sampled_from([None, 0.05]),
)


class Block(nn.Module):
    def __init__(self, width, layer):
        super().__init__()
        self.layer = layer
        self.up, self.down = nn.Linear(width, layer.hidden), nn.Linear(layer.hidden, width)
        self.gain = nn.Parameter(torch.rand(width))
        self.requires_grad_(not layer.frozen)

    def forward(self, x, rank):
        if not (self.layer.odd_ranks_skip_gain and rank % 2):
            x = x * self.gain
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.order = program.order
        self.scale = nn.Parameter(torch.tensor(0.9))
        self.blocks = nn.ModuleList(Block(program.width, layer) for layer in program.layers)
        for block in self.blocks:
            if block.layer.tied_to_first:
                block.gain = self.blocks[0].gain

    def forward(self, x, rank):
        x = x * self.scale
        for index in self.order:
            block = self.blocks[index % len(self.blocks)]
            if how := block.layer.recompute:
                x = checkpoint(block, x, rank, use_reentrant=how == "reentrant")
            else:
                x = block(x, rank)
        return x


def check(program, device):
    units = []
    for index, layer in enumerate(program.layers):
        units += [f"blocks.{index}.up"] * layer.sharded_inside + [f"blocks.{index}"] * layer.sharded
    twins = Twins(
        lambda: Model(program),
        units,
        width=program.width,
        loss=lambda model, x, rank: model(x, rank).sin().mean(),
        mesh=line() if program.on_mesh else None,
        strategy=program.strategy,
        cpu_offload=program.offload,
        device=device if program.on_device else "cpu",
    )
    for deferred in program.deferred:
        with sw.no_sync(twins.model) if deferred else contextlib.nullcontext():
            twins.backward()
    if program.max_norm is not None:
        expected = nn.utils.clip_grad_norm_(twins.plain.parameters(), program.max_norm)
        norm = sw.clip_grad_norm_(twins.model, program.max_norm)
        torch.testing.assert_close(norm.cpu(), expected)
    twins.train(1)
    torch.testing.assert_close(sw.full_state_dict(twins.model), twins.plain.state_dict())


@pytest.fixture(scope="module")
@rankwise.once
def programs():
    """Drawn beforehand, so that one launch checks many. A failure prints its program."""
    drawn = []

    @settings(
        max_examples=5 * EACH,
        phases=[Phase.generate],
        derandomize=True,
        deadline=None,
        database=None,
    )
    @given(PROGRAMS)
    def draw(program):
        drawn.append(program)

    draw()
    return drawn


@pytest.mark.ranks(1, 2, 3, 4, 5, backend=["gloo", "threads"], device="accelerator")
def test_drawn_programs_train_as_they_do_unsharded(programs, world_size, rank_device):
    for program in programs[world_size % 5 :: 5]:
        print(program)
        check(program, rank_device)
