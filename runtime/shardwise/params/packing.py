"""Many parameters in one flat tensor, so that they travel in one collective.

On the wire they are in rank order: all of rank 0's shards and the tag, then the same of rank 1.
For compute they are in parameter order, each contiguous.
"""

import math
from collections.abc import Sequence

import torch

from shardwise import comm
from shardwise.params import tags
from shardwise.params.rows import RowLayout
from shardwise.tensor.spec import contiguous_stride

# In elements. Matrix kernels are slower on operands that are not aligned.
_ALIGNMENT = 16

# A tensor's shape, strides and offset within a flat one.
_Place = tuple[tuple[int, ...], tuple[int, ...], int]


class Packing:
    """Where each shard of some parameters lies in the flat tensors. It holds no values."""

    def __init__(self, layouts: Sequence[RowLayout], tag: tags.Tag) -> None:
        self._tag = tag
        self._group = layouts[0].group
        self._sharded = layouts[0].options.sharded
        self._shapes = [layout.shape for layout in layouts]
        numels = [math.prod(shape) for shape in self._shapes]
        # Parameters that are not sharded pack as if there were one rank.
        self._positions = layouts[0].options.axis.positions if self._sharded else (0,)
        ranks = range(len(self._positions))
        self._in_order = sorted(ranks, key=self._positions.__getitem__)  # of their rows
        boxes = [[layout.boxes[rank] for layout in layouts] for rank in ranks]
        counts = [[0 if box is None else box.numel for box in theirs] for theirs in boxes]
        self._sizes = [sum(theirs) + tags.LENGTH for theirs in counts]
        self._shards_and_tags = [count for theirs in counts for count in (sum(theirs), tags.LENGTH)]
        self._wire = [count for theirs in counts for count in (*theirs, tags.LENGTH)]
        self._cuts = list(zip(*(counts[rank] for rank in self._in_order), strict=True))
        self._gaps = [-numel % _ALIGNMENT for numel in numels[:-1]] + [0]
        self.numel = sum(numels) + sum(self._gaps)
        self._whole_places = _end_to_end(self._shapes, self._gaps)
        self._my_places = _end_to_end([layout.my_shape for layout in layouts], [0] * len(layouts))

    def gather(self, shards: Sequence[torch.Tensor], dtype: torch.dtype) -> comm.Pending:
        """Start to gather. The result is for `check` and `unpack`."""
        parts = [*shards, self._tag.tensor(shards[0].dtype, shards[0].device)]
        if self._sharded and shards[0].dtype == dtype:
            return comm.all_gather(parts, self._sizes, self._group)
        flat = torch.cat([part.flatten() for part in parts]).to(dtype)
        if self._sharded:
            return comm.all_gather(flat, self._sizes, self._group)
        return comm.Pending([], lambda: flat)

    def check(self, gathered: torch.Tensor) -> None:
        """See that every rank sent the same unit."""
        self._tag.check(torch.cat(gathered.split_with_sizes(self._shards_and_tags)[1::2]))

    def unpack(self, gathered: torch.Tensor, buffer: torch.Tensor) -> None:
        """Put the parameters in order in `buffer`, which has `numel` elements."""
        wire, each = gathered.split_with_sizes(self._wire), len(self._gaps) + 1
        pieces: list[torch.Tensor] = []
        for index, gap in enumerate(self._gaps):
            pieces += [wire[rank * each + index] for rank in self._in_order]
            if gap:
                pieces.append(gathered.new_zeros(gap))
        torch.cat(pieces, out=buffer)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Each whole parameter in `buffer`."""
        return [buffer.as_strided(*place) for place in self._whole_places]

    def pack_gradients(
        self, gradients: Sequence[torch.Tensor | None], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Lay out whole gradients for `reduce`, with zeros for those that are None.

        Each rank's part ends with a flag for each parameter and then the tag, so the same
        collective that sums the gradients tells which of them any rank had.
        """
        flags = torch.ones(len(gradients), dtype=dtype, device=device)
        columns = []
        for index, (gradient, counts) in enumerate(zip(gradients, self._cuts, strict=True)):
            if gradient is None:
                flags[index] = 0
                gradient = flags.new_zeros(sum(counts))
            columns.append(gradient.flatten().split_with_sizes(counts))
        rows, tag = list(zip(*columns, strict=True)), self._tag.tensor(dtype, device)
        pieces = [piece for position in self._positions for piece in (*rows[position], flags, tag)]
        return torch.cat(pieces).to(dtype)

    def reduce(self, packed: torch.Tensor) -> comm.Pending:
        """Start to sum over the ranks, using `packed` up. The result is for `gradient_shards`."""
        if not self._sharded:
            return comm.all_reduce(packed, self._group, consume=True)
        sizes = [size + len(self._shapes) for size in self._sizes]
        return comm.reduce_scatter(packed, sizes, self._group, consume=True)

    def gradient_shards(self, reduced: torch.Tensor) -> list[torch.Tensor]:
        """This rank's rows of each gradient."""
        start = reduced.storage_offset()
        return [
            reduced.as_strided(shape, strides, start + offset)
            for shape, strides, offset in self._my_places
        ]

    def used_anywhere(self, reduced: torch.Tensor) -> list[bool]:
        """For each parameter, whether any rank had a gradient."""
        flags = reduced[-len(self._shapes) - tags.LENGTH : -tags.LENGTH]
        return (flags != 0).tolist()


def _end_to_end(shapes: Sequence[tuple[int, ...]], gaps: Sequence[int]) -> list[_Place]:
    """Where contiguous tensors lie, if each is followed by its gap."""
    places, offset = [], 0
    for shape, gap in zip(shapes, gaps, strict=True):
        places.append((shape, contiguous_stride(shape), offset))
        offset += math.prod(shape) + gap
    return places
