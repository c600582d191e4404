"""Which rank answers for which feature, and the all-to-all that carries a step's pieces."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import comm
from shardwise.embeddings.plan import Layout
from shardwise.embeddings.pooling import Bags, split_rows

# The other rank, and a feature or other label. Both ends sort their lanes, so no label travels.
Lane = tuple[int, str]


class Weighting(IntEnum):
    """What a feature's ids carry. Ranks follow the highest, so they make the same calls."""

    NONE = 0
    FIXED = 1
    LEARNED = 2  # the weights need a gradient

    @classmethod
    def of(cls, bags: Bags) -> "Weighting":
        if bags.weights is None:
            return cls.NONE
        learned = bags.weights.requires_grad and torch.is_grad_enabled()
        return cls.LEARNED if learned else cls.FIXED


@dataclass(frozen=True)
class Manifest:
    """What the ranks tell each other before any ids travel."""

    samples: list[int]  # in each rank's batch
    counts: dict[Lane, int]  # of ids on each inbound lane
    weighting: dict[str, int]  # of each feature


class Routes:
    """This rank's view of the plan. Empty shards get no lanes."""

    def __init__(self, layouts: Sequence[Layout], group: dist.ProcessGroup | None) -> None:
        self.layouts = layouts
        self.group = group
        self.rank = dist.get_rank(group)
        self.ranks = range(dist.get_world_size(group))
        self.features = {name: layout for layout in layouts for name in layout.table.features}
        self.holders = {
            feature: [rank for rank in self.ranks if layout.shards[rank].size]
            for feature, layout in self.features.items()
        }
        # The lanes into this rank's shard of each table.
        self.into = [
            [(rank, feature) for rank in self.ranks for feature in layout.table.features]
            if layout.shards[self.rank].size
            else []
            for layout in layouts
        ]
        # Each lane, with the columns that its shard holds.
        self.outbound = {
            (rank, feature): layout.shards[rank].columns
            for feature, layout in self.features.items()
            for rank in self.holders[feature]
        }
        self.inbound = {
            lane: self.outbound[self.rank, lane[1]] for lanes in self.into for lane in lanes
        }

    def divide(self, features: Mapping[str, Bags]) -> dict[Lane, Bags]:
        """The part of this rank's batch that goes down each outbound lane."""
        shares = {}
        for feature, layout in self.features.items():
            holders = self.holders[feature]
            parts = [features[feature]] * len(holders)
            if layout.sharding == "row_wise" and len(holders) > 1:
                parts = split_rows(features[feature], layout.block_size, len(holders))
            shares.update({(rank, feature): p for rank, p in zip(holders, parts, strict=True)})
        return shares

    def announce(self, shares: Mapping[Lane, Bags] | Exception, device: torch.device) -> Manifest:
        """Say what this rank will send. If any rank has an exception instead, raise on all.

        The bad news rides on the sizes, so a good step pays for no extra collective.
        """
        width = 1 + 2 * len(self.features)
        headers = [[-1] * width for _ in self.ranks]
        if not isinstance(shares, Exception):
            any_share = [shares[holders[0], feature] for feature, holders in self.holders.items()]
            common = [any_share[0].lengths.numel(), *map(int, map(Weighting.of, any_share))]
            headers = [
                common
                + [shares[r, f].ids.numel() if (r, f) in shares else 0 for f in self.features]
                for r in self.ranks
            ]
        sizes = [width] * len(self.ranks)
        sent = torch.tensor(headers, device=device)
        received = comm.exchange(sent, sizes, sizes, self.group).wait()
        heard = received.tolist()
        samples, *columns = (heard[field::width] for field in range(width))
        if min(samples) < 0:
            with comm.on_gpu([device]), comm.all_or_none(self.group):
                if isinstance(shares, Exception):
                    raise shares
        weighting = dict(zip(self.features, map(max, columns), strict=False))
        counts = dict(zip(self.features, columns[len(self.features) :], strict=True))
        return Manifest(samples, {(r, f): counts[f][r] for r, f in self.inbound}, weighting)

    def swap(
        self, pieces: Mapping[Lane, Tensor], expected: Mapping[Lane, tuple[int, ...]], empty: Tensor
    ) -> dict[Lane, Tensor]:
        """Send `pieces` and receive those whose shapes are `expected`, in one all-to-all.

        They travel with the dtype and device of `empty`. This rank's own are not copied.
        """
        own = {lane: pieces[lane].to(empty.dtype) for lane in pieces if lane[0] == self.rank}
        sending, receiving = [0] * len(self.ranks), [0] * len(self.ranks)
        flat = [empty]
        for lane in sorted(pieces.keys() - own):
            flat.append(pieces[lane].flatten())
            sending[lane[0]] += flat[-1].numel()
        lanes = sorted(expected.keys() - own)
        sizes = [math.prod(expected[lane]) for lane in lanes]
        for (rank, _), size in zip(lanes, sizes, strict=True):
            receiving[rank] += size
        received = comm.exchange(torch.cat(flat), sending, receiving, self.group).wait()
        return own | {
            lane: part if len(expected[lane]) == 1 else part.view(*expected[lane])
            for lane, part in zip(lanes, received.split_with_sizes(sizes), strict=True)
        }
