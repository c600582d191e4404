"""The arithmetic on one feature's bags that the unsharded, trained and served models share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class Bags:
    """One feature's bags, or the part of each that one shard can answer."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None = None
    # For a part: the whole bags' lengths, and where each id stood among all their ids.
    origin: tuple[Tensor, Tensor] | None = None

    def beside(self, weight: Tensor) -> "Bags":
        """These bags on the device of the table `weight`."""
        device = weight.device
        if weight.is_meta:
            raise RuntimeError(
                "The tables are on the meta device, so there is nothing to look up. "
                "Give them values with load_state_dict(state, assign=True)."
            )
        if self.ids.device == device and self.weights is None:
            return self
        return Bags(
            self.ids.to(device),
            self.lengths.to(device),
            None if self.weights is None else self.weights.to(device, weight.dtype),
            self.origin and (self.origin[0].to(device), self.origin[1].to(device)),
        )

    def part_of(self, whole: Tensor) -> Tensor:
        """Of a value for each id of the whole bags, those of this part's ids."""
        return whole if self.origin is None else whole.index_select(0, self.origin[1])

    def bag_of_each_id(self) -> Tensor:
        return torch.repeat_interleave(self.lengths, output_size=self.ids.numel())

    def positions(self) -> Tensor:
        """Each id's place in its original bag."""
        count = len(self.ids)
        lengths, places = self.origin or (self.lengths, torch.arange(count, device=self.ids.device))
        starts = lengths.cumsum(0) - lengths
        return places - starts.repeat_interleave(self.lengths, output_size=count)


def split_rows(bags: Bags, block_size: int, blocks: int) -> list[Bags]:
    """For each block of rows, the part of every bag that falls in it. Ids keep their values."""
    samples = bags.lengths.numel()
    owners = bags.ids // block_size
    places = stable_order(owners, blocks)
    cells = bags.bag_of_each_id().add_(owners, alpha=samples)
    lengths = cells.bincount(minlength=blocks * samples).view(blocks, samples)
    counts = lengths.sum(1).tolist()

    def by_block(tensor: Tensor) -> Sequence[Tensor]:
        return tensor.index_select(0, places).split_with_sizes(counts)

    weights = [None] * blocks if bags.weights is None else by_block(bags.weights)
    origins = [(bags.lengths, part) for part in places.split_with_sizes(counts)]
    return list(map(Bags, by_block(bags.ids), lengths.unbind(), weights, origins))


def weighted_sums(weight: Tensor, bags: Bags, first_row: int = 0, sparse: bool = False) -> Tensor:
    """One row a bag, from a shard whose first row is the table's `first_row`."""
    if not weight.numel():
        return weight.new_zeros(len(bags.lengths), weight.shape[1])
    return functional.embedding_bag(
        bags.ids - first_row if first_row else bags.ids,
        weight,
        _bounds(bags.lengths),
        mode="sum",
        sparse=sparse,
        per_sample_weights=bags.weights,
        include_last_offset=True,
    )


def join(parts: Sequence[Tensor], sharding: str) -> Tensor:
    """The whole bags' sums, in new memory, from the sums that each shard found."""
    if sharding == "row_wise" and len(parts) > 1:
        return sum(parts[1:], parts[0])
    return torch.cat(list(parts), dim=1)


def finish(sums: Tensor, lengths: Tensor, pooling: str) -> Tensor:
    """Pool whole bags. A mean of each shard's part would divide by too little."""
    if pooling == "sum":
        return sums
    # In half precision a length above 256 would be rounded before it divides.
    exact = torch.promote_types(sums.dtype, torch.float32)
    return (sums / lengths.clamp(min=1).to(sums.device, exact).unsqueeze(1)).to(sums.dtype)


def stable_order(owners: Tensor, blocks: int) -> Tensor:
    """The places that sort `owners`, which are from 0 to `blocks - 1`."""
    if not owners.is_cpu:
        return owners.argsort(stable=True)
    # numpy sorts narrow integers by radix, many times faster than torch does on the CPU.
    narrow = owners.numpy().astype(np.min_scalar_type(blocks - 1))
    return torch.from_numpy(narrow.argsort(kind="stable"))


def _bounds(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(0), (1, 0))
