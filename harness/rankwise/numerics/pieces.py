"""What the ranks hold of one value, and the assembly of those whose layout is declared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rankwise.numerics.values import Declared

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Piece:
    """Values that one rank holds, or that several hold together."""

    ranks: tuple[int, ...]
    values: torch.Tensor
    call: int = 0  # which of the rank's calls of the module gave it, as with micro-batches
    load: int = 1  # the size of that call's input, by which a mean of means is weighted
    declared: Declared | None = None
    # Once assembled: the box that each rank gave, and whether the parts were addends.
    boxes: tuple[Box, ...] = ()
    pending_sum: bool = False

    @property
    def label(self) -> tuple[object, ...]:
        return self.ranks, self.call, tuple(self.values.shape)

    @property
    def cut(self) -> set[int]:
        """The dimensions along which its ranks declared it to be cut."""
        sizes = self.values.shape
        return {d for box in self.boxes for d, span in enumerate(box) if span != slice(0, sizes[d])}


def assemble(pieces: Sequence[Piece]) -> list[Piece]:
    """Join the parts of each replica of a distributed tensor. Plain pieces stay as they are.

    The result is a piece again: under data parallelism, a mesh's whole tensor is a few rows.
    """
    joined = []
    replicas: dict[object, list[tuple[Piece, Declared]]] = {}
    for piece in pieces:
        said = piece.declared
        if said is None:
            joined.append(piece)
        else:
            key = said.mesh, said.replica, said.shape, piece.call
            replicas.setdefault(key, []).append((piece, said))
    joined += [_join(parts) for parts in replicas.values()]
    return sorted(joined, key=lambda piece: (piece.ranks, piece.call))


def _join(parts: Sequence[tuple[Piece, Declared]]) -> Piece:
    first, said = parts[0]
    if len(parts) == 1 and first.values.shape == said.shape and not said.partial:
        return replace(first, declared=None)
    # Complex values have become pairs of reals, in one more dimension.
    whole = first.values.new_zeros([*said.shape, *first.values.shape[len(said.shape) :]])
    ranks, boxes = [], []
    for piece, said in parts:
        if piece.values.numel():
            spans = zip(said.starts, piece.values.shape, strict=False)
            boxes.append(tuple(slice(start, start + size) for start, size in spans))
            ranks.append(piece.ranks[0])
            whole[boxes[-1]].add_(piece.values, alpha=said.weight)
    return replace(
        first,
        ranks=tuple(ranks) or first.ranks,
        values=whole,
        declared=None,
        boxes=tuple(boxes),
        pending_sum=said.partial,
    )
