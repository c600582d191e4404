"""Drawn models, options and steps, against the unsharded program."""

import contextlib
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankwise
import shardwise as sw
from suites.runtime.params.twins import STRATEGIES, Twins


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
    strategy: str
    offload: bool
    on_sim: bool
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


def check(program):
    units = []
    for index, layer in enumerate(program.layers):
        units += [f"blocks.{index}.up"] * layer.sharded_inside + [f"blocks.{index}"] * layer.sharded
    twins = Twins(
        lambda: Model(program),
        units,
        width=program.width,
        loss=lambda model, x, rank: model(x, rank).sin().mean(),
        strategy=program.strategy,
        cpu_offload=program.offload,
        device="sim" if program.on_sim else "cpu",
    )
    for deferred in program.deferred:
        with sw.no_sync(twins.model) if deferred else contextlib.nullcontext():
            twins.backward()
    if program.max_norm is not None:
        expected = nn.utils.clip_grad_norm_(twins.plain.parameters(), program.max_norm)
        norm = sw.clip_grad_norm_(twins.model, program.max_norm)
        torch.testing.assert_close(norm.cpu(), expected)
    twins.train()
    torch.testing.assert_close(sw.full_state_dict(twins.model), twins.plain.state_dict())


def check_all(programs):
    for program in programs:
        try:
            check(program)
        except Exception as error:
            error.add_note(repr(program))
            raise


@pytest.mark.parametrize("backend", ["gloo", "threads"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_drawn_programs_train_as_they_do_unsharded(ranks, backend):
    programs = []

    # All are drawn first, so that one launch checks them. A failure names its program.
    @settings(
        max_examples=int(os.environ.get("PROGRAMS", 8)),
        phases=[Phase.generate],
        deadline=None,
        database=None,
    )
    @seed(f"{ranks} {backend}")
    @given(PROGRAMS)
    def draw(program):
        programs.append(program)

    draw()
    rankwise.run(check_all, programs, ranks=ranks, backend=backend, device="sim")
