"""How one parameter is divided among the ranks: by rows, as `torch.chunk` does.

The engine moves plain tensors: a rank's *rows*, and what all the rows make when *gathered*. A
layout translates between those and what the program sees, which is all that `mesh=` changes.
"""

from dataclasses import dataclass, field
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from shardwise import comm
from shardwise.params.options import Options
from shardwise.state import Box, Layout, layout_of
from shardwise.tensor import ShardedTensor
from shardwise.tensor.placements import chunk_lengths


@dataclass(frozen=True)
class RowLayout(Layout):
    """A parameter that is a plain tensor of its rows, with the options of its first unit."""

    options: Options = field(kw_only=True)

    @classmethod
    def of(cls, shape: tuple[int, ...], options: Options) -> "RowLayout":
        return cls(shape, row_boxes(shape, options), options.group, options=options)

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def compute_device(self) -> torch.device:
        return self.options.device

    @property
    def my_shape(self) -> tuple[int, ...]:
        """That of this rank's rows."""
        return tuple(self.cut(torch.empty(self.shape, device="meta")).shape)

    @property
    def is_parallel(self) -> bool:
        """Whether forward sees a `ShardedTensor`."""
        return False

    @property
    def twins(self) -> comm.Team:
        """The ranks of tensor parallelism that hold the same rows, and have the same batch."""
        return comm.Team(())

    def cut(self, gathered: torch.Tensor) -> torch.Tensor:
        """A view of this rank's rows. A scalar is sharded as a vector of one element."""
        box = self.boxes[dist.get_rank(self.group)]
        if self.options.sharded and not self.shape:
            return gathered.view(1)[: box is not None]
        return gathered if box is None else box.of(gathered)

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's rows of the parameter or of its `.grad`."""
        return tensor

    def at_rest(self, rows: torch.Tensor) -> torch.Tensor:
        """The parameter, or the `.grad`, that has these rows."""
        return rows

    def for_compute(self, gathered: torch.Tensor) -> torch.Tensor:
        """What the module's forward sees."""
        return gathered

    def from_compute(self, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient of what forward saw, plain and dense, and shaped as what was gathered."""
        if isinstance(gradient, ShardedTensor):  # the module's output met one
            return gradient.full_tensor()
        return gradient if gradient.layout == torch.strided else gradient.to_dense()

    def to_whole(self, gathered: torch.Tensor) -> torch.Tensor:
        """The unsharded tensor. Every rank must call this."""
        return gathered

    def from_whole(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of what this rank would gather."""
        return whole

    def is_whole(self, parameter: torch.Tensor) -> bool:
        return not isinstance(parameter, ShardedTensor) and parameter.shape == self.full_shape

    @torch.inference_mode(False)
    def exchange(self, parameter: nn.Parameter, value: torch.Tensor) -> torch.Tensor:
        """Give the parameter a value of another shape, and no gradient. Return the old value.

        The object stays the same, so that ties and an optimiser made earlier still hold.
        """
        previous, parameter.grad = parameter.data, None
        # While any graph through a leaf is alive, autograd expects gradients of the shape that it
        # had then. A change of dtype makes it look again.
        other = torch.float16 if parameter.dtype == torch.float32 else torch.float32
        parameter.data = parameter.new_empty(0, dtype=other)
        parameter.data = value
        return previous


def row_layout(parameter: torch.Tensor) -> RowLayout:
    return cast(RowLayout, layout_of(parameter))


def row_boxes(shape: tuple[int, ...], options: Options) -> tuple[Box | None, ...]:
    """The rows of each rank of the group."""
    if not options.sharded:
        return Layout.replicated(shape, options.group).boxes
    if not shape:
        return Layout.on_rank(shape, 0, options.group).boxes
    axis = options.axis
    in_order = Layout.split(shape, 0, chunk_lengths(shape[0], axis.size), options.group).boxes
    return tuple(in_order[position] for position in axis.positions)
