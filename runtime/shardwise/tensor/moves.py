"""Turn this rank's piece under some placements into its piece under others."""

from collections.abc import Iterator, Sequence

import torch

from shardwise.comm import Axis, Team
from shardwise.tensor import collectives
from shardwise.tensor.placements import (
    PARTIAL,
    REPLICATE,
    Partial,
    Placement,
    Placements,
    Replicate,
    Shard,
    chunk_lengths,
)
from shardwise.tensor.spec import Spec
from shardwise.tensor.torch_private import is_traced


def move(local: torch.Tensor, spec: Spec, target: Placements) -> torch.Tensor:
    """The piece under `target`, which may be a view of `local`. Every rank must call this."""
    current = list(spec.placements)
    for index, placement in _steps(spec.placements, target):
        shape = spec.shape
        if any(isinstance(earlier, Shard) for earlier in current[:index]):
            outer = (*current[:index], *spec.replicated[index:])
            shape = spec.but(placements=outer).local_shape()
        local = _step(local, current[index], placement, shape, spec.grid.axes[index])
        current[index] = placement
    return local


def from_first_rank(whole: torch.Tensor, spec: Spec, *, overwrite: bool = False) -> torch.Tensor:
    """This rank's piece of the `whole` that the mesh's first rank passes, in new memory.

    With `overwrite`, it may be a view of `whole`, which must have no gaps. That needs no memory.
    """
    team = Team(spec.grid.axes)
    travels = not (
        whole.is_meta or is_traced(whole) or (whole.is_cpu and team.device.type != "cpu")
    )
    if overwrite and travels:
        return move(team.broadcast_(whole), spec.but(placements=spec.replicated), spec.placements)
    local = whole
    for axis, placement in zip(spec.grid.axes, spec.placements, strict=True):
        sends = axis.position == 0
        if isinstance(placement, Shard):
            pieces = _cut(local, placement.dim, axis)
            shapes = [pieces[axis.position].shape, *[(0,)] * (axis.size - 1)]
            outgoing = pieces if sends else [piece.reshape(-1)[:0] for piece in pieces]
            local = collectives.exchange(outgoing, shapes, axis)[0]
        elif placement == REPLICATE:
            shapes = [local.shape, *[(0,)] * (axis.size - 1)]
            local = collectives.gather(local if sends else local.reshape(-1)[:0], shapes, axis)[0]
        else:
            local = _as_addend(local, axis)
    return local


def _steps(source: Placements, target: Placements) -> Iterator[tuple[int, Placement]]:
    """Changes of one mesh dimension each that lead from `source` to `target`.

    Where several mesh dimensions cut one tensor dimension, the later ones cut the pieces of the
    earlier. So a cut can change only once those inside it have been undone.
    """
    current = list(source)
    for index in reversed(range(len(source))):
        outer = zip(source[:index], target[:index], strict=True)
        if isinstance(source[index], Shard) and any(
            old != new and source[index] in (old, new) for old, new in outer
        ):
            current[index] = REPLICATE
            yield index, REPLICATE
    for index, placement in enumerate(target):
        if current[index] != placement:
            yield index, placement


def _step(
    local: torch.Tensor, old: Placement, new: Placement, shape: Sequence[int], axis: Axis
) -> torch.Tensor:
    """Change one mesh dimension. `shape` is what the mesh dimensions before it left."""
    match old, new:
        case Replicate(), Shard(dim):
            lengths = chunk_lengths(shape[dim], axis.size)
            return local.narrow(dim, sum(lengths[: axis.position]), lengths[axis.position])
        case Partial(), Replicate():
            return collectives.sum_all(local, axis)
        case Partial(), Shard(dim):
            return collectives.sum_pieces(_cut(local, dim, axis), axis)
        case Shard(dim), Shard(new_dim):
            pieces = _cut(local, new_dim, axis)
            shapes = _pieces_of(pieces[axis.position].shape, dim, shape[dim], axis)
            return torch.cat(collectives.exchange(pieces, shapes, axis), dim)
        case Shard(dim), _:
            shapes = _pieces_of(local.shape, dim, shape[dim], axis)
            local = torch.cat(collectives.gather(local, shapes, axis), dim)
    return _as_addend(local, axis) if new == PARTIAL else local


def _cut(local: torch.Tensor, dim: int, axis: Axis) -> Sequence[torch.Tensor]:
    return local.split_with_sizes(chunk_lengths(int(local.shape[dim]), axis.size), dim)


def _pieces_of(like: Sequence[int], dim: int, length: int, axis: Axis) -> list[tuple[int, ...]]:
    return [(*like[:dim], n, *like[dim + 1 :]) for n in chunk_lengths(length, axis.size)]


def _as_addend(local: torch.Tensor, axis: Axis) -> torch.Tensor:
    """The values on the first rank and zeros on the others, which sum exactly in any dtype."""
    # With zeros_like, a compiler would drop the collective that made `local` on some ranks only.
    dropped = torch.full((), axis.position != 0, dtype=torch.bool, device=local.device)
    return local.masked_fill(dropped, 0)
