"""The layout of a parameter under `mesh=`: a `ShardedTensor` of the unsharded shape."""

from dataclasses import dataclass, field

import torch
from torch import nn

from shardwise import comm
from shardwise.params.options import Options
from shardwise.params.rows import RowLayout, row_boxes
from shardwise.tensor import Shard, ShardedTensor, pieces
from shardwise.tensor.grid import Grid
from shardwise.tensor.placements import REPLICATE, Placements
from shardwise.tensor.spec import Spec, contiguous_stride


@dataclass(frozen=True)
class MeshLayout(RowLayout):
    """Under tensor parallelism, `shape` and `boxes` describe this rank's piece of the whole."""

    resting: Spec = field(kw_only=True)
    beside: Grid | None = field(kw_only=True)  # the module's tensor parallelism
    parallel: Spec | None = field(kw_only=True)  # how forward sees it, unless as a plain tensor

    @classmethod
    def on(
        cls, whole: torch.Tensor, options: Options, beside: Grid | None, placed: Placements | None
    ) -> "MeshLayout":
        """`placed` says how tensor parallelism has cut a tensor like `whole`, if it has."""
        if options.grid is None:
            raise TypeError("A MeshLayout needs options that have a mesh.")
        rows = Shard(0) if options.sharded else REPLICATE
        ours: Placements = (*[REPLICATE] * (len(options.grid.axes) - 1), rows)
        theirs = placed or (REPLICATE,) * (0 if beside is None else len(beside.axes))
        shape = tuple(whole.shape)
        like = shape, contiguous_stride(shape), 0, whole.dtype, options.resting_device
        resting = Spec(options.grid.for_parameters(beside), theirs + ours, *like)
        parallel = Spec(beside, placed, *like) if beside and placed else None
        gathered = shape if parallel is None else parallel.local_shape()
        return cls(
            gathered,
            row_boxes(gathered, options),
            options.group,
            options=options,
            resting=resting,
            beside=beside,
            parallel=parallel,
        )

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.resting.shape

    @property
    def is_parallel(self) -> bool:
        return self.parallel is not None

    @property
    def twins(self) -> comm.Team:
        return comm.Team(self.beside.axes if self.beside and self.parallel is None else ())

    def rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return pieces.piece_under(tensor, self.resting)

    def at_rest(self, rows: torch.Tensor) -> torch.Tensor:
        return pieces.joined(rows, self.resting)

    def for_compute(self, gathered: torch.Tensor) -> torch.Tensor:
        return gathered if self.parallel is None else pieces.joined(gathered, self.parallel)

    def from_compute(self, gradient: torch.Tensor) -> torch.Tensor:
        if self.parallel is None:
            return super().from_compute(gradient)
        return pieces.piece_under(gradient.to_dense(), self.parallel)

    def to_whole(self, gathered: torch.Tensor) -> torch.Tensor:
        return pieces.whole_of(self.for_compute(gathered))

    def from_whole(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.parallel is None else pieces.piece_under(whole, self.parallel)

    @torch.inference_mode(False)
    def exchange(self, parameter: nn.Parameter, value: torch.Tensor) -> torch.Tensor:
        # What an earlier exchange returned goes back as it is, as a graph may be holding it.
        if not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        parameter.grad = None
        pieces.swap(parameter, value.requires_grad_(parameter.requires_grad))
        return value


def parallel_placements(parameter: torch.Tensor) -> Placements | None:
    """How tensor parallelism has cut a parameter that no unit owns yet."""
    return parameter.placements if isinstance(parameter, ShardedTensor) else None
