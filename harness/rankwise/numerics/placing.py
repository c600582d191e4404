"""Finds where in a whole tensor each of some parts lies, from their values alone.

It only proposes places: `layouts.py` measures them.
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
_SAMPLE = 64  # a part's slices that are enough to tell which region it lies in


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


def as_blocks(
    whole: torch.Tensor, parts: Sequence[torch.Tensor], slack: float
) -> Iterator[Placing]:
    """Each part is one block, the plainest way first."""
    ordered = _in_order(whole.shape, parts)
    if ordered is not None:
        yield ordered
    yield from _anywhere(whole, parts, slack)


def with_gaps(whole: torch.Tensor, parts: Sequence[torch.Tensor]) -> Iterator[Placing]:
    """A part's slices need not be adjacent. This search costs many times as much."""
    yield from _as_interleaved(whole, parts)
    yield from _as_picked(whole, parts)


def has_distinct_slices(whole: torch.Tensor, dims: Sequence[int]) -> bool:
    """Whether a part that is cut along `dims` can lie in one place only."""
    return all(len(_sketch(whole, [dim]).sum(0).unique()) == whole.shape[dim] for dim in dims)


def _in_order(shape: Sequence[int], parts: Sequence[torch.Tensor]) -> Placing | None:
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


def _anywhere(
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


def _as_interleaved(whole: torch.Tensor, parts: Sequence[torch.Tensor]) -> Iterator[Placing]:
    """Each part has a block of each of some equal sections, as of a fused QKV projection."""
    for dim in cut_dimensions(whole.shape, parts):
        common = math.gcd(whole.shape[dim], *(part.shape[dim] for part in parts))
        for sections in {*range(2, 9), common} - {1}:
            if common % sections:
                continue
            folded = [part.unflatten(dim, (sections, -1)) for part in parts]
            placing = next(_anywhere(whole.unflatten(dim, (sections, -1)), folded, 0.0))
            indices = torch.arange(whole.shape[dim]).view(sections, -1)
            yield Placing(
                [
                    (*p[:dim], indices[p[dim : dim + 2]].flatten().tolist(), *p[dim + 2 :])
                    for p in placing.places
                ]
            )


def _as_picked(whole: torch.Tensor, parts: Sequence[torch.Tensor]) -> Iterator[Placing]:
    """Along one dimension a part has any of the slices, in order, as an expert has tokens."""
    for dim in cut_dimensions(whole.shape, parts):
        if whole.shape[dim] * max(part.shape[dim] for part in parts) > _MOST_PAIRS:
            continue
        regions = {
            shape: [
                (region, _sketch(whole[region], [dim]).T)
                for region in _even_blocks(whole.shape, shape, dim, len(parts))
            ]
            for shape in {part.shape for part in parts}
        }
        picked = [_pick_region(regions[part.shape], part, dim) for part in parts]
        yield Placing([place for place, _ in picked], [c for _, copies in picked for c in copies])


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


def _even_blocks(
    whole: Sequence[int], part: Sequence[int], free: int, most_step: int
) -> Iterator[Place]:
    """The places that a stride and then a split would give a part, along all but one dimension."""
    choices = [
        [slice(0, size)] if dim == free else list(_spans(size, length, most_step))
        for dim, (size, length) in enumerate(zip(whole, part, strict=True))
    ]
    return itertools.product(*choices)


def _spans(size: int, length: int, most_step: int) -> Iterator[slice]:
    """An uneven split has its longer parts first, so count parts from both ends."""
    for step in range(1, min(size // length, most_step if length > 1 else 1) + 1):
        if size % step:
            continue
        last = size // step - length
        offsets = sorted({*range(0, last, length), *range(last, -1, -length)})
        for first, offset in itertools.product(range(step), offsets):
            start = first + offset * step
            yield slice(start, start + (length - 1) * step + 1, step if step > 1 else None)


def _pick_region(
    regions: Sequence[tuple[Place, torch.Tensor]], part: torch.Tensor, dim: int
) -> tuple[Place, list[Place]]:
    """A part's place in the best of the regions, each given with its sketch, and all its copies."""
    ours = _sketch(part, [dim]).T
    best = regions
    if len(regions) > 1:
        sample = ours[:: math.ceil(len(ours) / _SAMPLE)]
        errors = [_align(_squared_distances(sample, theirs))[0] for _, theirs in regions]
        most = min(errors) + _ROUNDING * float(ours.square().sum())
        best = [region for region, error in zip(regions, errors, strict=True) if error <= most]
    region, theirs = best[0]
    distances = _squared_distances(ours, theirs)
    rounding = _ROUNDING * float(theirs.square().sum())
    near = distances <= 1.5 * distances.min(1, keepdims=True) + rounding
    copies = near.any(0).nonzero()[0].tolist()
    repeats = [other for other, sketch in best if torch.dist(sketch, theirs) ** 2 <= rounding]
    place = _with(region, dim, _align(np.where(near, distances.min(1)[:, None], distances))[1])
    return place, [_with(other, dim, copies) for other in repeats]


def _squared_distances(ours: torch.Tensor, theirs: torch.Tensor) -> np.ndarray:
    return torch.cdist(ours, theirs).square().numpy()


def _align(distances: np.ndarray) -> tuple[float, list[int]]:
    """A column for each row, each after the last, with the least total. Ties go to the first."""
    rows, columns = distances.shape
    spare = columns - rows + 1
    # For each row and each number of columns skipped before it, the least total up to there.
    totals = [distances[0, :spare]]
    for row in range(1, rows):
        totals.append(distances[row, row : row + spare] + np.minimum.accumulate(totals[-1]))
    picked, skipped = [], spare - 1
    for row in reversed(range(rows)):
        skipped = int(totals[row][: skipped + 1].argmin())
        picked.append(row + skipped)
    return float(totals[-1].min()), picked[::-1]
