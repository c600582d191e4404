"""One training step's lookup: ids go to the shards and sums come back; gradients go the other way.

It is a single autograd node, so every rank makes the same collectives in backward, whichever
tables it holds and whichever outputs its loss reads.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.embeddings.gradients import id_weight_gradient, table_gradient
from shardwise.embeddings.memory import GradientMemory
from shardwise.embeddings.pooling import Bags, join, weighted_sums
from shardwise.embeddings.routes import Lane, Manifest, Routes, Weighting
from shardwise.tensor.function import Function
from shardwise.tensor.pieces import whole_of

# Labels of pieces that travel beside the features', whose names have no dot.
_LENGTHS, _READ = ".lengths", ".read"


def look_up(
    routes: Routes,
    manifest: Manifest,
    shares: Mapping[Lane, Bags],
    shards: Sequence[Tensor],
    memories: Sequence[GradientMemory],
    upstream: Sequence[Tensor],
) -> dict[str, Tensor]:
    """Each feature's weighted sums for this rank's batch. There is a shard and a memory a table.

    Backward is sure to reach `upstream`, even where this rank's weights do not depend on it.
    """
    step = _Step(routes, manifest, shares, shards, memories)
    if step.learns:
        # Another rank's weights need this rank's backward, even if all is frozen here.
        upstream = [*upstream, torch.empty(0, device=shards[0].device, requires_grad=True)]
    id_weights = [shares[lane].weights for lane in step.lanes(routes.outbound, Weighting.LEARNED)]
    sums = _Lookup.apply(step, *shards, *id_weights, *upstream)
    return dict(zip(routes.features, sums, strict=True))


class _Lookup(Function):
    """The node that runs a `_Step`."""

    @staticmethod
    def forward(ctx: Any, step: "_Step", *inputs: Tensor) -> tuple[Tensor, ...]:
        shards = inputs[: len(step.routes.layouts)]
        ctx.step = step
        ctx.set_materialize_grads(False)
        # Activation checkpointing repeats forward, collectives included, when backward first reads
        # a saved tensor. So every rank must read one, whichever outputs its loss reads.
        ctx.save_for_backward(*(shards if step.learns else [step.floats]))
        return step.forward(shards)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # An output that met a ShardedTensor has one for its gradient.
        grads = tuple(None if grad is None else whole_of(grad) for grad in grads)
        found = [None, *ctx.step.backward(grads, ctx.saved_tensors, ctx.needs_input_grad[1:])]
        needed = ctx.needs_input_grad
        found += [None] * (len(needed) - len(found))
        return tuple(grad if need else None for grad, need in zip(found, needed, strict=True))


class _Step:
    """What forward leaves for backward."""

    def __init__(
        self,
        routes: Routes,
        manifest: Manifest,
        shares: Mapping[Lane, Bags],
        shards: Sequence[Tensor],
        memories: Sequence[GradientMemory],
    ) -> None:
        self.routes, self.manifest, self.shares, self.memories = routes, manifest, shares, memories
        self.learns = Weighting.LEARNED in manifest.weighting.values()
        self.samples = manifest.samples[routes.rank]
        self.dtypes = [shard.dtype for shard in shards]
        wide = functools.reduce(torch.promote_types, set(self.dtypes))
        self.floats = shards[0].new_empty(0, dtype=wide)
        self.asked: dict[int, Bags] = {}  # all that the ranks want of each shard that is not empty

    def lanes(self, lanes: Iterable[Lane], least: Weighting) -> list[Lane]:
        return [lane for lane in lanes if self.manifest.weighting[lane[1]] >= least]

    def forward(self, shards: Sequence[Tensor]) -> tuple[Tensor, ...]:
        routes = self.routes
        arrived = self._send_bags()
        answers: dict[Lane, Tensor] = {}
        for index, lanes in enumerate(routes.into):
            if lanes:
                first_row = routes.layouts[index].shards[routes.rank].rows.start
                bags = _end_to_end([arrived[lane] for lane in lanes], first_row, shards[index])
                self.asked[index] = bags
                sums = weighted_sums(shards[index].detach(), bags)
                sizes = [self.manifest.samples[rank] for rank, _ in lanes]
                answers.update(zip(lanes, sums.split_with_sizes(sizes), strict=True))
        shapes = {lane: (self.samples, len(columns)) for lane, columns in routes.outbound.items()}
        parts = routes.swap(answers, shapes, self.floats)
        return tuple(
            join([parts[r, feature] for r in routes.holders[feature]], layout.sharding).to(dtype)
            for layout, dtype in zip(routes.layouts, self.dtypes, strict=True)
            for feature in layout.table.features
        )

    def backward(
        self, grads: Sequence[Tensor | None], shards: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the shards, then of the learned weights on each outbound lane."""
        routes = self.routes
        arrived, read = self._send_gradients(dict(zip(routes.features, grads, strict=True)))
        # As in the unsharded model, an output that a loss did not read adds no rows, not even of
        # zeros, and a table that none read has no gradient. Optimisers tell these apart.
        read_by_any = {feature for _, feature in read}
        found: list[Tensor | None] = []
        answers: dict[Lane, Tensor] = {}
        for index, (layout, lanes) in enumerate(zip(routes.layouts, routes.into, strict=True)):
            shape, dtype = layout.shards[routes.rank].shape, self.dtypes[index]
            counts = [self.manifest.counts[lane] for lane in lanes]
            if lanes:
                grad = torch.cat([arrived[lane] for lane in lanes]).to(dtype)
                if self.learns and self.lanes(lanes, Weighting.LEARNED):
                    per_id = id_weight_gradient(shards[index], self.asked[index], grad)
                    answers.update(zip(lanes, per_id.split_with_sizes(counts), strict=True))
                grad /= len(routes.ranks)
            else:
                grad = self.floats.new_empty(0, shape[1], dtype=dtype)
            if needed[index] and not read_by_any.isdisjoint(layout.table.features):
                runs = [(lane in read, count) for lane, count in zip(lanes, counts, strict=True)]
                bags, memory = self.asked.get(index), self.memories[index]
                found.append(table_gradient(shape, bags, grad, runs, layout.table.sparse, memory))
            else:
                found.append(None)
        if self.learns:
            found += self._return_id_gradients(answers, read)
        return found

    def _send_bags(self) -> dict[Lane, Bags]:
        routes, manifest = self.routes, self.manifest
        pieces, shapes = {}, {}
        for lane, bags in self.shares.items():
            pieces[lane], pieces[_lengths_of(lane)] = bags.ids, bags.lengths
        for lane, count in manifest.counts.items():
            shapes[lane], shapes[_lengths_of(lane)] = (count,), (manifest.samples[lane[0]],)
        got = routes.swap(pieces, shapes, self.floats.long())
        weights = self._send_weights() if any(manifest.weighting.values()) else {}
        return {
            lane: Bags(got[lane], got[_lengths_of(lane)], weights.get(lane))
            for lane in routes.inbound
        }

    def _send_weights(self) -> dict[Lane, Tensor]:
        outbound = self.lanes(self.routes.outbound, Weighting.FIXED)
        inbound = self.lanes(self.routes.inbound, Weighting.FIXED)
        return self.routes.swap(
            {lane: _weights_or_ones(self.shares[lane], self.floats) for lane in outbound},
            {lane: (self.manifest.counts[lane],) for lane in inbound},
            self.floats,
        )

    def _send_gradients(
        self, grads: Mapping[str, Tensor | None]
    ) -> tuple[dict[Lane, Tensor], set[Lane]]:
        """The gradient on each inbound lane, and the features that each rank's loss read."""
        routes = self.routes
        flags = self.floats.new_tensor([grad is not None for grad in grads.values()])
        pieces = {(rank, _READ): flags for rank in routes.ranks}
        shapes: dict[Lane, tuple[int, ...]] = dict.fromkeys(pieces, (len(grads),))
        for lane, columns in routes.outbound.items():
            grad = grads[lane[1]]
            if grad is None:
                grad = self.floats.new_zeros(self.samples, len(columns))
            elif len(columns) < grad.shape[1]:
                grad = grad.narrow(1, columns.start, len(columns))
            pieces[lane] = grad
        for lane, columns in routes.inbound.items():
            shapes[lane] = (self.manifest.samples[lane[0]], len(columns))
        arrived = routes.swap(pieces, shapes, self.floats)
        read = {
            (rank, feature)
            for rank in routes.ranks
            for feature in compress(grads, arrived[rank, _READ].tolist())
        }
        return arrived, read

    def _return_id_gradients(
        self, answers: Mapping[Lane, Tensor], read: set[Lane]
    ) -> list[Tensor | None]:
        outbound = self.lanes(self.routes.outbound, Weighting.LEARNED)
        got = self.routes.swap(
            {lane: answers[lane] for lane in self.lanes(answers, Weighting.LEARNED)},
            {lane: self.shares[lane].ids.shape for lane in outbound},
            self.floats,
        )
        return [got[lane] if (self.routes.rank, lane[1]) in read else None for lane in outbound]


def _lengths_of(lane: Lane) -> Lane:
    return lane[0], lane[1] + _LENGTHS


def _end_to_end(parts: Sequence[Bags], first_row: int, shard: Tensor) -> Bags:
    """All of `parts` as one run of bags, whose ids count from the shard's first row."""
    ids = torch.cat([bags.ids for bags in parts])
    weights = None
    if any(bags.weights is not None for bags in parts):
        weights = torch.cat([_weights_or_ones(bags, shard) for bags in parts]).to(shard.dtype)
    lengths = torch.cat([bags.lengths for bags in parts])
    return Bags(ids.sub_(first_row) if first_row else ids, lengths, weights)


def _weights_or_ones(bags: Bags, like: Tensor) -> Tensor:
    return like.new_ones(len(bags.ids)) if bags.weights is None else bags.weights
