"""Finds where in a whole tensor each of some parts lies, from their values alone.

Each function proposes places, cheapest first. None of them judges: `layouts.py` measures.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rankwise.numerics.distance import finite

# For each dimension, the indices that a part holds. At most one of them is a list.
Place = tuple[slice | list[int], ...]

_CHANNELS = 8  # a search sees this many random mixtures of the dimensions that are not cut
_ROUNDING = 1e-11  # of a squared distance, over the tensor's squared norm
_MOST_PAIRS = 1 << 22  # of slices, that are compared one with another


@dataclass(frozen=True)
class Placing:
    """A place for each part."""

    places: Sequence[Place]
    copies: Sequence[Place] = ()  # places whose values repeat those of `places`

    def missing(self, shape: Sequence[int]) -> float:
        """The share of the whole that no part holds."""
        places = [*self.places, *self.copies]
        cut = [any(p[dim] != slice(0, size) for p in places) for dim, size in enumerate(shape)]
        sizes = [size if is_cut else 1 for size, is_cut in zip(shape, cut, strict=True)]
        held = torch.zeros(sizes, dtype=torch.bool)
        for place in places:
            held[place] = True
        return 1 - int(held.sum()) / held.numel()


def cut_dimensions(shape: Sequence[int], parts: Sequence[torch.Tensor]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if any(p.shape[dim] < size for p in parts)]


def in_order(shape: Sequence[int], parts: Sequence[torch.Tensor]) -> Placing | None:
    """Every part is the whole, or they follow one another along one dimension."""
    whole = tuple(slice(0, size) for size in shape)
    cut = cut_dimensions(shape, parts)
    if not cut:
        return Placing([whole] * len(parts))
    dim = cut[0]
    ends = list(itertools.accumulate(part.shape[dim] for part in parts))
    if len(cut) > 1 or ends[-1] != shape[dim]:
        return None
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    return Placing([_with(whole, dim, span) for span in spans])


def as_blocks(
    whole: torch.Tensor, parts: Sequence[torch.Tensor], slack: float
) -> Iterator[Placing]:
    """Each part is a block, anywhere. Places within `slack` of the best are tried second."""
    cut = cut_dimensions(whole.shape, parts)
    if not cut:
        return
    target = _sketch(whole, cut)
    errors = [_sliding_errors(target, _sketch(part, cut)) for part in parts]
    rounding = _ROUNDING * float(target.square().sum())
    loose = slack**2 / len(parts)
    tried: list[list[Place]] = []
    for margin in (rounding, rounding + loose):
        fitting = [error <= 1.5 * error.min() + margin for error in errors]
        places = _spread(whole.shape, parts, cut, fitting)
        if places not in tried:
            tried.append(places)
            yield Placing(places)


def as_interleaved(whole: torch.Tensor, parts: Sequence[torch.Tensor]) -> Iterator[Placing]:
    """Each part has a block of each of some equal sections, as of a fused QKV projection."""
    for dim in cut_dimensions(whole.shape, parts):
        common = math.gcd(whole.shape[dim], *(part.shape[dim] for part in parts))
        for sections in {*range(2, 9), common} - {1}:
            if common % sections:
                continue
            folded = [part.unflatten(dim, (sections, -1)) for part in parts]
            placing = next(as_blocks(whole.unflatten(dim, (sections, -1)), folded, 0.0))
            indices = torch.arange(whole.shape[dim]).view(sections, -1)
            yield Placing(
                [
                    (*p[:dim], indices[p[dim : dim + 2]].flatten().tolist(), *p[dim + 2 :])
                    for p in placing.places
                ]
            )


def as_picked(whole: torch.Tensor, parts: Sequence[torch.Tensor]) -> Iterator[Placing]:
    """Along one dimension a part has any of the slices, in order, as an expert has tokens."""
    for dim in cut_dimensions(whole.shape, parts):
        if whole.shape[dim] * max(part.shape[dim] for part in parts) > _MOST_PAIRS:
            continue
        best = [
            min(
                (_pick(whole, part, dim, around) for around in _even_blocks(whole, part, dim)),
                key=lambda picked: picked[0],
            )
            for part in parts
        ]
        yield Placing([place for _, place, _ in best], [copies for _, _, copies in best])


def has_distinct_slices(whole: torch.Tensor, dims: Sequence[int]) -> bool:
    """Whether a part that is cut along `dims` can lie in one place only."""
    return all(len(_sketch(whole, [dim]).sum(0).unique()) == whole.shape[dim] for dim in dims)


def _with(place: Place, dim: int, indices: slice | list[int]) -> Place:
    return (*place[:dim], indices, *place[dim + 1 :])


def _sketch(values: torch.Tensor, cut: Sequence[int]) -> torch.Tensor:
    """A few channels, and then the `cut` dimensions. Distances stay about what they were."""
    sizes = [values.shape[dim] for dim in cut]
    rows = finite(values).movedim(tuple(cut), tuple(range(len(cut)))).reshape(*sizes, -1).double()
    if rows.shape[-1] > _CHANNELS:
        generator = torch.Generator().manual_seed(0)
        mixtures = torch.randn(rows.shape[-1], _CHANNELS, generator=generator, dtype=rows.dtype)
        rows = rows @ mixtures / math.sqrt(_CHANNELS)
    return rows.movedim(-1, 0)


def _sliding_products(whole: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
    """The inner product of two sketches, at each offset where the window lies inside the whole."""
    # numpy's transforms need no plan and no threads, which cost more than torch's save here.
    sizes, dims = whole.shape[1:], range(1, whole.dim())
    ours, theirs = (np.fft.rfftn(each.numpy(), sizes, dims) for each in (window, whole))
    spectrum = (theirs * ours.conj()).sum(0)
    products = torch.from_numpy(np.fft.irfftn(spectrum, sizes, range(len(sizes))))
    inside = [slice(0, size - part + 1) for size, part in zip(sizes, window.shape[1:], strict=True)]
    return products[tuple(inside)]


def _sliding_errors(whole: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
    squares = _sliding_products(whole.square(), torch.ones_like(window))
    return (squares - 2 * _sliding_products(whole, window) + window.square().sum()).clamp(min=0)


def _spread(
    shape: Sequence[int],
    parts: Sequence[torch.Tensor],
    cut: Sequence[int],
    fitting: Sequence[torch.Tensor],
) -> list[Place]:
    """Of the offsets that fit a part, take the first that covers the most of what is still open."""
    still_open = torch.ones([1, *(shape[dim] for dim in cut)], dtype=torch.float64)
    places: list[Place] = [()] * len(parts)
    for index in sorted(range(len(parts)), key=lambda index: int(fitting[index].sum())):
        sizes = [parts[index].shape[dim] for dim in cut]
        offsets = fitting[index].nonzero()
        choice = 0
        if len(offsets) > 1:
            gains = _sliding_products(still_open, still_open.new_ones([1, *sizes])).round()
            choice = int(gains[fitting[index]].argmax())
        starts = offsets[choice].tolist()
        spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        still_open[0][tuple(spans)] = 0
        by_dim = dict(zip(cut, spans, strict=True))
        places[index] = tuple(by_dim.get(dim, slice(0, size)) for dim, size in enumerate(shape))
    return places


def _even_blocks(whole: torch.Tensor, part: torch.Tensor, free: int) -> Iterator[Place]:
    """The places that `torch.chunk` or a stride would give a part, along all but one dimension."""
    choices = []
    for dim, (size, length) in enumerate(zip(whole.shape, part.shape, strict=True)):
        spans = [slice(0, size)]
        if dim != free and length < size:
            starts = {*range(0, size - length, length), size - length}
            spans = [slice(start, start + length) for start in sorted(starts)]
            if size % length == 0:
                spans += [slice(start, size, size // length) for start in range(size // length)]
        choices.append(spans)
    return itertools.product(*choices)


def _pick(
    whole: torch.Tensor, part: torch.Tensor, dim: int, around: Place
) -> tuple[float, Place, Place]:
    """Match a part's slices to those of the whole: the error, their place, and all their copies."""
    theirs, ours = _sketch(whole[around], [dim]).T, _sketch(part, [dim]).T
    errors = torch.cdist(ours, theirs).square()
    rounding = _ROUNDING * float(theirs.square().sum())
    near = errors <= 1.5 * errors.amin(1, keepdim=True) + rounding
    picked: list[int] = []
    for row in range(len(ours)):
        first = picked[-1] + 1 if picked else 0
        last = len(theirs) - len(ours) + row  # each later slice needs a place too
        picked.append(first + int(near[row, first : last + 1].byte().argmax()))
    error = float(errors[range(len(ours)), picked].sum())
    copies = near.any(0).nonzero().flatten().tolist()
    return error, _with(around, dim, picked), _with(around, dim, copies)
