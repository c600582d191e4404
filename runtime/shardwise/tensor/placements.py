"""How a tensor lies along one dimension of a mesh."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Shard:
    """Each rank holds one piece of the tensor, cut along `dim` as `torch.chunk` cuts."""

    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise TypeError(
                f"Shard takes the index of a tensor dimension, but got {self.dim!r}. "
                "Pass an int, as in Shard(0)."
            )

    def __repr__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True, slots=True)
class Replicate:
    """Every rank holds the same values."""


@dataclass(frozen=True, slots=True)
class Partial:
    """The values are the sum of what the ranks hold."""


Placement = Shard | Replicate | Partial
Placements = tuple[Placement, ...]

REPLICATE = Replicate()
PARTIAL = Partial()


def reduced(placements: Placements) -> Placements:
    """The placements once every pending sum has been taken."""
    return tuple(REPLICATE if placement == PARTIAL else placement for placement in placements)


def checked(placements: Sequence[Placement], mesh_ndim: int, shape: Sequence[int]) -> Placements:
    """A user's placements for a tensor of `shape`, with negative dimensions counted from 0."""
    if not isinstance(placements, Sequence) or not all(
        isinstance(placement, Placement) for placement in placements
    ):
        raise TypeError(
            f"Got {placements!r} for placements. Pass a list of shardwise's Shard(dim), "
            "Replicate() or Partial(), one for each dimension of the mesh."
        )
    if len(placements) != mesh_ndim:
        raise ValueError(
            f"Got the placements {list(placements)} for a {mesh_ndim}-D mesh. "
            "Pass exactly one for each dimension of the mesh."
        )
    ndim = len(shape)
    for placement in placements:
        if isinstance(placement, Shard) and not -ndim <= placement.dim < ndim:
            choice = f"a dimension from {-ndim} to {ndim - 1}" if ndim else "Replicate()"
            raise ValueError(
                f"{placement} names no dimension of a tensor of shape {tuple(shape)}. Use {choice}."
            )
    return tuple(Shard(p.dim % ndim) if isinstance(p, Shard) else p for p in placements)


def chunk_lengths(length: int, parts: int) -> list[int]:
    """The lengths that `torch.chunk` gives, and 0 for each part that it leaves out."""
    step = -(-length // parts)
    return [max(0, min(step, length - step * part)) for part in range(parts)]
