"""All that is known about a sharded tensor without looking at its values."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwise.tensor.grid import Grid
from shardwise.tensor.placements import REPLICATE, Placements, Shard, chunk_lengths


@dataclass(slots=True, eq=False)
class Spec:
    """Never changed once made, as tensors and plans share it.

    Shape, stride and offset are those that the unsharded tensor would have. Torch chooses ops by
    them (`reshape` views or copies), so they must not depend on the rank, as a shard's own do.
    """

    grid: Grid
    placements: Placements
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    key: str = field(init=False)  # text, because a string remembers its hash

    def __post_init__(self) -> None:
        self.key = (
            f"{self.grid.name}{self.placements}{self.shape}{self.stride}"
            f"{self.offset}{self.dtype}{self.device}"
        )

    @classmethod
    def like(cls, whole: torch.Tensor, grid: Grid, placements: Placements | None = None) -> "Spec":
        """The spec of a plain tensor once it has `placements`: by default, replicated."""
        return cls(
            grid,
            placements or (REPLICATE,) * len(grid.axes),
            tuple(map(int, whole.shape)),
            tuple(map(int, whole.stride())),
            int(whole.storage_offset()),
            whole.dtype,
            whole.device,
        )

    def but(self, **changes: Any) -> "Spec":
        return dataclasses.replace(self, **changes)

    def copied(self, placements: Placements) -> "Spec":
        """The spec of a copy that has other placements."""
        return self.but(placements=placements, stride=self.dense_stride(self.shape), offset=0)

    @property
    def replicated(self) -> Placements:
        return (REPLICATE,) * len(self.placements)

    @property
    def is_expanded(self) -> bool:
        """Whether several elements are one and the same memory."""
        return any(n > 1 and step == 0 for n, step in zip(self.shape, self.stride, strict=True))

    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's piece. Each mesh dimension cuts what the ones before it left."""
        shape = list(self.shape)
        for axis, placement in zip(self.grid.axes, self.placements, strict=True):
            if isinstance(placement, Shard):
                shape[placement.dim] = chunk_lengths(shape[placement.dim], axis.size)[axis.position]
        return tuple(shape)

    def local_offsets(self) -> tuple[int, ...]:
        """Where this rank's piece starts in each dimension of the whole tensor."""
        offsets, shape = [0] * len(self.shape), list(self.shape)
        for axis, placement in zip(self.grid.axes, self.placements, strict=True):
            if isinstance(placement, Shard):
                lengths = chunk_lengths(shape[placement.dim], axis.size)
                offsets[placement.dim] += sum(lengths[: axis.position])
                shape[placement.dim] = lengths[axis.position]
        return tuple(offsets)

    @property
    def has_empty_piece(self) -> bool:
        """Whether some rank holds no element. The last one holds the fewest."""
        shape = list(self.shape)
        for axis, placement in zip(self.grid.axes, self.placements, strict=True):
            if isinstance(placement, Shard):
                shape[placement.dim] = chunk_lengths(shape[placement.dim], axis.size)[-1]
        return 0 in shape

    def dense_stride(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Strides with no gaps for `shape`, whose dimensions lie in memory in our order."""
        if self.is_expanded:
            return contiguous_stride(shape)
        stride, step = [0] * len(shape), 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.stride[dim], -dim)):
            stride[dim] = step
            step *= max(shape[dim], 1)
        return tuple(stride)

    def laid_out(self, local: torch.Tensor, *, copy: bool) -> torch.Tensor:
        """The values of `local`, lying in memory as the unsharded tensor's do."""
        stride = self.dense_stride(local.shape)
        if not copy and local.stride() == stride:
            return local
        return local.new_empty_strided(local.shape, stride).copy_(local)

    def stand_in(self) -> torch.Tensor:
        """The unsharded tensor, on the meta device."""
        empty = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")
        if not self.offset:
            return empty
        extent = self.offset + empty.untyped_storage().nbytes() // self.dtype.itemsize
        return empty.new_empty(extent).as_strided(self.shape, self.stride, self.offset)


def contiguous_stride(shape: Sequence[int]) -> tuple[int, ...]:
    stride = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        stride[dim - 1] = stride[dim] * max(shape[dim], 1)
    return tuple(stride)
