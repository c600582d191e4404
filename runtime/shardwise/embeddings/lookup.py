"""One training step's lookup: ids go to the shards and sums come back; gradients go the other way.

It is a single autograd node, so every rank makes the same collectives in backward, whichever
tables it holds and whichever outputs its loss reads.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise.embeddings.gradients import id_weight_gradient, table_gradient
from shardwise.embeddings.plan import Layout
from shardwise.embeddings.pooling import Bags, join, weighted_sums
from shardwise.embeddings.routes import Lane, Manifest, Routes, Weighting


def look_up(
    routes: Routes,
    manifest: Manifest,
    shares: Mapping[Lane, Bags],
    shards: Sequence[Tensor],
    upstream: Sequence[Tensor],
) -> dict[str, Tensor]:
    """Each feature's weighted sums for this rank's batch. `shards` has one tensor a table.

    Backward is sure to reach `upstream`, even where this rank's weights do not depend on it.
    """
    step = _Step(routes, manifest, shares, shards)
    if step.learns:
        # Another rank's weights need this rank's backward, even if all is frozen here.
        upstream = [*upstream, torch.empty(0, device=shards[0].device, requires_grad=True)]
    id_weights = [shares[lane].weights for lane in step.lanes(routes.outbound, Weighting.LEARNED)]
    sums = _Lookup.apply(step, *shards, *id_weights, *upstream)  # type: ignore[no-untyped-call]
    return dict(zip(routes.features, sums, strict=True))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: "_Step", *inputs: Tensor) -> tuple[Tensor, ...]:
        shards = inputs[: len(step.routes.layouts)]
        ctx.step = step
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(shards if step.learns else ()))
        return step.forward(shards)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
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
    ) -> None:
        self.routes, self.manifest, self.shares = routes, manifest, shares
        self.learns = Weighting.LEARNED in manifest.weighting.values()
        self.samples = manifest.samples[routes.rank]
        self.dtypes = {
            layout.table.name: shard.dtype
            for layout, shard in zip(routes.layouts, shards, strict=True)
        }
        wide = functools.reduce(torch.promote_types, set(self.dtypes.values()))
        self.floats = shards[0].new_empty(0, dtype=wide)
        self.asked: dict[str, Bags] = {}  # by table: all that the ranks want of this rank's shard

    def lanes(self, lanes: Iterable[Lane], least: Weighting) -> list[Lane]:
        return [lane for lane in lanes if self.manifest.weighting[lane[1]] >= least]

    def forward(self, shards: Sequence[Tensor]) -> tuple[Tensor, ...]:
        routes = self.routes
        arrived = self._send_bags()
        answers: dict[Lane, Tensor] = {}
        for layout, shard in zip(routes.layouts, shards, strict=True):
            if lanes := self._lanes_into(layout):
                first_row = layout.shards[routes.rank].rows.start
                bags = _end_to_end([arrived[lane] for lane in lanes], first_row, shard)
                self.asked[layout.table.name] = bags
                sums = weighted_sums(shard.detach(), bags)
                sizes = [self.manifest.samples[rank] for rank, _ in lanes]
                answers.update(zip(lanes, sums.split_with_sizes(sizes), strict=True))
        returned = routes.swap(
            [(lane[0], answers[lane]) for lane in routes.inbound],
            [(lane[0], (self.samples, len(routes.columns(*lane)))) for lane in routes.outbound],
            self.floats,
        )
        parts = dict(zip(routes.outbound, returned, strict=True))
        return tuple(
            join([parts[rank, feature] for rank in routes.holders[feature]], layout.sharding).to(
                self.dtypes[layout.table.name]
            )
            for feature, layout in routes.features.items()
        )

    def backward(
        self, grads: Sequence[Tensor | None], shards: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the shards, then of the learned weights on each outbound lane."""
        routes = self.routes
        arrived, read = self._send_gradients(dict(zip(routes.features, grads, strict=True)))
        found: list[Tensor | None] = []
        answers: dict[Lane, Tensor] = {}
        for index, layout in enumerate(routes.layouts):
            table, lanes = layout.table, self._lanes_into(layout)
            shape = layout.shards[routes.rank].shape
            dtype = self.dtypes[table.name]
            nothing = self.floats.new_empty(0, shape[1], dtype=dtype)
            grad = torch.cat([nothing, *(arrived[lane] for lane in lanes)]).to(dtype)
            bags = self.asked.get(table.name)
            counts = [self.manifest.counts[lane] for lane in lanes]
            if bags is not None and self.lanes(lanes, Weighting.LEARNED):
                per_id = id_weight_gradient(shards[index], bags, grad)
                answers.update(zip(lanes, per_id.split_with_sizes(counts), strict=True))
            # As in the unsharded model, an output that a loss did not read adds no rows, not even
            # of zeros, and a table that none read has no gradient. Optimisers tell these apart.
            if needed[index] and any((r, f) in read for r in routes.ranks for f in table.features):
                runs = [(lane in read, count) for lane, count in zip(lanes, counts, strict=True)]
                grad /= len(routes.ranks)
                found.append(table_gradient(shape, bags, grad, runs, table.sparse))
            else:
                found.append(None)
        if self.learns:
            outbound = self.lanes(routes.outbound, Weighting.LEARNED)
            returned = routes.swap(
                [
                    (lane[0], answers[lane])
                    for lane in self.lanes(routes.inbound, Weighting.LEARNED)
                ],
                [(lane[0], (len(self.shares[lane].ids),)) for lane in outbound],
                self.floats,
            )
            for (_, feature), per_id in zip(outbound, returned, strict=True):
                found.append(per_id if (routes.rank, feature) in read else None)
        return found

    def _lanes_into(self, layout: Layout) -> list[Lane]:
        if not layout.shards[self.routes.rank].size:
            return []
        return [(rank, feature) for rank in self.routes.ranks for feature in layout.table.features]

    def _send_bags(self) -> dict[Lane, Bags]:
        routes, samples, counts = self.routes, self.manifest.samples, self.manifest.counts
        outbound = [(lane[0], self.shares[lane]) for lane in routes.outbound]
        received = routes.swap(
            [(rank, piece) for rank, bags in outbound for piece in (bags.ids, bags.lengths)],
            [(r, (size,)) for r, f in routes.inbound for size in (counts[r, f], samples[r])],
            self.floats.new_empty(0, dtype=torch.int64),
        )
        weights = self._send_weights() if any(self.manifest.weighting.values()) else {}
        return {
            lane: Bags(ids, lengths, weights.get(lane))
            for lane, ids, lengths in zip(
                routes.inbound, received[::2], received[1::2], strict=True
            )
        }

    def _send_weights(self) -> dict[Lane, Tensor]:
        outbound = self.lanes(self.routes.outbound, Weighting.FIXED)
        inbound = self.lanes(self.routes.inbound, Weighting.FIXED)
        received = self.routes.swap(
            [(lane[0], _weights_or_ones(self.shares[lane], self.floats)) for lane in outbound],
            [(lane[0], (self.manifest.counts[lane],)) for lane in inbound],
            self.floats,
        )
        return dict(zip(inbound, received, strict=True))

    def _send_gradients(
        self, grads: Mapping[str, Tensor | None]
    ) -> tuple[dict[Lane, Tensor], set[Lane]]:
        """The gradient on each inbound lane, and the features that each rank's loss read."""
        routes = self.routes
        flags = self.floats.new_tensor([grad is not None for grad in grads.values()])
        pieces = [(rank, flags) for rank in routes.ranks]
        for rank, feature in routes.outbound:
            grad, columns = grads[feature], routes.columns(rank, feature)
            if grad is None:
                grad = self.floats.new_zeros(self.samples, len(columns))
            elif len(columns) < grad.shape[1]:
                grad = grad[:, columns.start : columns.stop]
            pieces.append((rank, grad))
        shapes: dict[tuple[int, str | None], tuple[int, ...]] = {
            (rank, None): (len(flags),) for rank in routes.ranks
        }
        for rank, feature in routes.inbound:
            width = len(routes.columns(routes.rank, feature))
            shapes[rank, feature] = (self.manifest.samples[rank], width)
        # Sorting is stable, so each rank's flags stay ahead of its lanes.
        keys = sorted(shapes, key=lambda key: key[0])
        received = routes.swap(
            sorted(pieces, key=lambda piece: piece[0]),
            [(key[0], shapes[key]) for key in keys],
            self.floats,
        )
        arrived = dict(zip(keys, received, strict=True))
        heard = torch.stack([arrived[rank, None] for rank in routes.ranks]).tolist()
        read = {(r, f) for r in routes.ranks for f, on in zip(grads, heard[r], strict=True) if on}
        return {lane: arrived[lane] for lane in routes.inbound}, read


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
