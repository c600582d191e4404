"""Ranks that act together: one process group, or all of a mesh, which has no group of its own."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise.comm.agreement import all_or_none, require_same, transport_device

Value = TypeVar("Value")


@dataclass(frozen=True)
class Axis:
    """The ranks that share all of this rank's mesh coordinates but one."""

    group: dist.ProcessGroup
    position: int  # of this rank
    positions: tuple[int, ...]  # of each rank of the group, which sorts them as the mesh may not

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Axis":
        """A group's ranks in their own order. None is the default group."""
        positions = tuple(range(dist.get_world_size(group)))
        return cls(group or dist.group.WORLD, dist.get_rank(group), positions)  # type: ignore[arg-type]

    @property
    def size(self) -> int:
        return len(self.positions)

    @property
    def first(self) -> int:
        """The rank, in the group, that is at position 0."""
        return self.positions.index(0)


@dataclass(frozen=True)
class Team:
    """Each call runs along one axis after another, and so reaches every rank.

    A team with no axis is this process alone, and never communicates.
    """

    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Team":
        """A group's ranks, or this process alone in a program that has no process group."""
        return cls((Axis.of(group),) if dist.is_initialized() else ())

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def rank(self) -> int:
        rank = 0
        for axis in self.axes:
            rank = rank * axis.size + axis.position
        return rank

    @property
    def device(self) -> torch.device:
        """A device whose tensors the team can carry: the CPU, if it can."""
        return transport_device(self.axes[0].group) if self.axes else torch.device("cpu")

    def simplified(self) -> "Team":
        """The default group, if these are all of its ranks, so that rank 0 is the program's."""
        return Team.of(None) if self.axes and self.size == dist.get_world_size() else self

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all. It must not communicate."""
        # What one axis has spread along a row, the next spreads down the columns.
        with contextlib.ExitStack() as stack:
            for axis in self.axes:
                stack.enter_context(all_or_none(axis.group))
            yield

    def require_same(self, value: object, what: str) -> None:
        """Raise ValueError on every rank unless all pass an equal, picklable value."""
        differences = []
        for axis in self.axes:
            try:
                require_same(value, what, axis.group)
            except ValueError as difference:
                if len(self.axes) == 1:
                    raise
                differences.append(difference)
        if len(self.axes) > 1:
            with self.all_or_none():
                if differences:
                    raise differences[0]

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace the tensor's values by their sum over the ranks."""
        for axis in self.axes:
            dist.all_reduce(tensor, group=axis.group)
        return tensor

    def bounds(self, number: int) -> tuple[int, int]:
        """The least and the greatest of the ranks' numbers."""
        both = torch.tensor([number, -number], device=self.device)
        for axis in self.axes:
            dist.all_reduce(both, dist.ReduceOp.MIN, group=axis.group)
        least, negated = both.tolist()
        return least, -negated

    def broadcast_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace the values of a tensor that has no gaps in memory by the first rank's."""
        if tensor.numel():
            # As bytes, since backends do not know every dtype.
            raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            for axis in self.axes:
                dist.broadcast(raw, group=axis.group, group_src=axis.first)
        return tensor

    def from_first(self, value: Value) -> Value:
        """The first rank's value, which must be picklable."""
        boxed = [value]
        for axis in self.axes:
            dist.broadcast_object_list(boxed, group=axis.group, group_src=axis.first)
        return boxed[0]

    def to_first(self, value: Value) -> list[Value]:
        """Give the first rank everyone's value, in rank order. The others get an empty list."""
        values = [value]
        for axis in reversed(self.axes):
            arrived: list[Any] = [None] * axis.size
            receiver = arrived if axis.position == 0 else None
            dist.gather_object(values, receiver, group=axis.group, group_dst=axis.first)
            if receiver is None:
                return []
            by_position = dict(zip(axis.positions, arrived, strict=True))
            values = [value for position in range(axis.size) for value in by_position[position]]
        return values
