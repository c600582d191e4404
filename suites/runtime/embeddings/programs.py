"""Small random models and batches, and their results by `torch.nn.functional.embedding_bag`.

The oracle shares no code with shardwise. Hypothesis draws the shapes; seeds fill in the numbers.
"""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import shardwise as sw

SHARDINGS = ("table_wise", "row_wise", "column_wise")
seeded = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


class IdAndPosition(nn.Module):
    """A user's processor. It reads the ids, branches on its input, and has a buffer."""

    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("offset", torch.tensor(2.0))

    def forward(self, ids, positions):
        if len(ids) == 0:
            return self.offset.new_zeros(0)
        return self.offset + self.slope * (ids - positions)


@dataclass(frozen=True)
class Model:
    tables: list
    plan: dict | None
    processors: dict  # feature -> "position", "own" or None
    frozen: list  # names of tables
    seed: int

    @property
    def features(self):
        return {feature: table for table in self.tables for feature in table.features}

    def values(self):
        """The parameters, under their unsharded keys."""
        generator = torch.Generator().manual_seed(self.seed)
        shapes = {f"tables.{t.name}.weight": (t.rows, t.dim) for t in self.tables}
        for feature, kind in self.processors.items():
            if kind == "position":
                shapes[f"processors.{feature}.weight"] = (3,)
            elif kind == "own":
                shapes[f"processors.{feature}.slope"] = ()
        frozen = [f"tables.{name}.weight" for name in self.frozen]
        return {
            key: torch.randn(shape, generator=generator).double().requires_grad_(key not in frozen)
            for key, shape in shapes.items()
        }

    def build(self, device="cpu"):
        make = {"position": lambda: sw.PositionWeights(3), "own": IdAndPosition}
        processors = {feature: make[kind]() for feature, kind in self.processors.items() if kind}
        bags = sw.EmbeddingBags(self.tables, processors=processors, device=device).double()
        for key, value in self.values().items():
            parameter = dict(bags.named_parameters())[key]
            parameter.requires_grad_(value.requires_grad).detach().copy_(value.detach())
        return bags


@dataclass(frozen=True)
class Inputs:
    """One rank's batch, and the features that its loss reads."""

    ids: dict  # feature -> a list of ids for each sample
    weights: str | None  # "fixed" or "learned"
    dtype: torch.dtype
    read: list

    def batch(self):
        bags = [bag for feature in self.ids.values() for bag in feature]
        values = torch.tensor([i for bag in bags for i in bag], dtype=self.dtype)
        lengths = torch.tensor([len(bag) for bag in bags], dtype=self.dtype)
        weights = None
        if self.weights:
            weights = torch.arange(len(values)).double().cos()
            weights.requires_grad_(self.weights == "learned")
        return sw.JaggedBatch(list(self.ids), values, lengths, weights)

    def loss(self, pooled):
        return sum((pooled[feature] + 1).sin().sum() for feature in self.read)


@st.composite
def models(draw):
    tables = [
        sw.Table(
            f"t{index}",
            rows=draw(st.integers(1, 9)),
            dim=draw(st.integers(1, 5)),
            features=[f"f{index}_{n}" for n in range(draw(st.integers(1, 2)))],
            pooling=draw(st.sampled_from(["sum", "mean"])),
            sparse=draw(st.booleans()),
        )
        for index in range(draw(st.integers(1, 3)))
    ]
    plan = {table.name: draw(st.sampled_from([*reversed(SHARDINGS), None])) for table in tables}
    kinds = st.sampled_from([None, "position", "own"])
    return Model(
        tables,
        {name: sharding for name, sharding in plan.items() if sharding} or None,
        {feature: draw(kinds) for table in tables for feature in table.features},
        [table.name for table in tables if draw(st.integers(0, 5)) == 5],
        draw(st.integers(0, 999)),
    )


@st.composite
def inputs(draw, model):
    chance = random.Random(draw(st.integers(0, 999)))
    keys = chance.sample(list(model.features), len(model.features))
    samples = draw(st.sampled_from([3, 0, 1, 5]))
    ids = {
        key: [
            chance.choices(range(model.features[key].rows), k=chance.choice([0, 1, 2, 5]))
            for _ in range(samples)
        ]
        for key in keys
    }
    return Inputs(
        ids,
        draw(st.sampled_from([None, "fixed", "learned"])),
        draw(st.sampled_from([torch.int64, torch.int32])),
        keys[: draw(st.sampled_from([len(keys), 1]))],
    )


@st.composite
def programs(draw, batches):
    model = draw(models())
    return model, [draw(inputs(model)) for _ in range(batches)]


def oracle(model, values, given, batch):
    """`{feature: pooled}` for `batch`, which `given` made, from the parameters in `values`."""
    pooled, start = {}, 0
    for feature, bags in given.ids.items():
        table = model.features[feature]
        weight = values[f"tables.{table.name}.weight"]
        ids = torch.tensor([i for bag in bags for i in bag], dtype=torch.int64)
        positions = torch.tensor([p for bag in bags for p in range(len(bag))], dtype=torch.int64)
        offsets = torch.tensor(list(accumulate(map(len, bags), initial=0)))

        factors = []
        if batch.weights is not None:
            factors.append(batch.weights[start : start + len(ids)])
        start += len(ids)
        if model.processors[feature] == "position":
            factors.append(values[f"processors.{feature}.weight"][positions.clamp(max=2)])
        if model.processors[feature] == "own" and len(ids):
            factors.append(2 + values[f"processors.{feature}.slope"] * (ids - positions))

        options = {"sparse": table.sparse, "include_last_offset": True, "mode": table.pooling}
        if factors:  # which torch takes for sums only
            options.update(mode="sum", per_sample_weights=torch.stack(factors).prod(0))
        pooled[feature] = functional.embedding_bag(ids, weight, offsets, **options)
        if factors and table.pooling == "mean":
            pooled[feature] = pooled[feature] / offsets.diff().clamp(min=1).unsqueeze(1)
    return pooled


def mixed_model(device="cpu", sparse=True):
    """A table for each sharding and named after it, so that `MIXED_PLAN` uses all three."""
    tables = [
        sw.Table(name, rows=11, dim=5, features=[f"{name}_ids"], pooling=pooling, sparse=sparse)
        for name, pooling in zip(SHARDINGS, ["sum", "mean", "sum"], strict=True)
    ]
    processors = {"row_wise_ids": sw.PositionWeights(3), "column_wise_ids": IdAndPosition()}
    bags = sw.EmbeddingBags(tables, processors=processors, device=device).double()
    # From a generator of its own, so that every rank can build the same model.
    generator = torch.Generator().manual_seed(0)
    for parameter in bags.parameters():
        parameter.detach().copy_(torch.randn(parameter.shape, generator=generator))
    return bags


MIXED_PLAN = {name: name for name in SHARDINGS}


def mixed_batch(seed, samples=4):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, (3 * samples,), generator=generator)
    values = torch.randint(11, (int(lengths.sum()),), generator=generator)
    return sw.JaggedBatch([f"{name}_ids" for name in SHARDINGS], values, lengths)


def loss_of(pooled):
    return sum((output + 1).sin().sum() for output in pooled.values())
