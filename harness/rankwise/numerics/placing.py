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
_Region = tuple[Place, torch.Tensor]  # a part of the whole, and a sketch of each of its slices

_CHANNELS = 8  # a search sees this many random mixtures of the dimensions that are not cut
_ROUNDING = 1e-11  # of a squared distance, over the tensor's squared norm
_MOST_PAIRS = 1 << 22  # of slices, that are compared one with another at a time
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


def with_gaps(
    whole: torch.Tensor, parts: Sequence[torch.Tensor], slack: float
) -> Iterator[Placing]:
    """A part's slices need not be adjacent.

    This costs many times as much, so each way is given up once a part is far beyond `slack`.
    """
    yield from _as_interleaved(whole, parts, slack)
    yield from _as_picked(whole, parts, slack)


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


def _as_interleaved(
    whole: torch.Tensor, parts: Sequence[torch.Tensor], slack: float
) -> Iterator[Placing]:
    """Each part has a block of each of some equal sections, as of a fused QKV projection."""
    for dim in cut_dimensions(whole.shape, parts):
        common = math.gcd(whole.shape[dim], *(part.shape[dim] for part in parts))
        for sections in {*range(2, 9), common} - {1}:
            if common % sections:
                continue
            folded = [part.unflatten(dim, (sections, -1)) for part in parts]
            target = whole.unflatten(dim, (sections, -1))
            cut = cut_dimensions(target.shape, folded)
            sketch = _sketch(target, cut)
            if _is_far(_sliding_errors(sketch, _sketch(folded[0], cut)).min(), sketch, slack):
                continue
            placing = next(_anywhere(target, folded, 0.0))
            indices = torch.arange(whole.shape[dim]).view(sections, -1)
            yield Placing(
                [
                    (*p[:dim], indices[p[dim : dim + 2]].flatten().tolist(), *p[dim + 2 :])
                    for p in placing.places
                ]
            )


def _as_picked(
    whole: torch.Tensor, parts: Sequence[torch.Tensor], slack: float
) -> Iterator[Placing]:
    """Along one dimension a part has any of the slices, in order, as an expert has tokens."""
    for dim in cut_dimensions(whole.shape, parts):
        regions: dict[torch.Size, list[_Region]] = {}
        found = []
        for part in parts:
            if part.shape not in regions:
                blocks = _even_blocks(whole.shape, part.shape, dim, len(parts))
                regions[part.shape] = [(each, _sketch(whole[each], [dim]).T) for each in blocks]
            ours = _sketch(part, [dim]).T
            best = _nearest_regions(regions[part.shape], ours, slack)
            if not best:
                break
            found.append((best, ours))
        else:
            picked = [_pick(best, ours, dim) for best, ours in found]
            copies = [copy for _, others in picked for copy in others]
            yield Placing([place for place, _ in picked], copies)


def _is_far(squared_error: float | torch.Tensor, sketch: torch.Tensor, slack: float) -> bool:
    """Whether an error in a sketch is more than chance can make of a true one within `slack`."""
    return bool(squared_error > (4 * slack) ** 2 + _ROUNDING * sketch.square().sum())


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


def _nearest_regions(regions: Sequence[_Region], ours: torch.Tensor, slack: float) -> list[_Region]:
    """The one that fits a sample of a part's slices best, and its repeats. None if that is far."""
    sample = ours[:: math.ceil(len(ours) / _SAMPLE)]
    errors = [_align(_squared_distances(sample, theirs))[0] for _, theirs in regions]
    _, best = regions[int(np.argmin(errors))]
    if _is_far(min(errors), best, slack):
        return []
    rounding = _ROUNDING * float(best.square().sum())
    return [region for region in regions if torch.dist(region[1], best) ** 2 <= rounding]


def _pick(regions: Sequence[_Region], ours: torch.Tensor, dim: int) -> tuple[Place, list[Place]]:
    """Match a part's slices to those of some equal regions: their place, and all their copies."""
    first, theirs = regions[0]
    rounding = _ROUNDING * float(theirs.square().sum())
    picked: list[int] = []
    is_copy = np.zeros(len(theirs), dtype=bool)
    for some in ours.split(max(1, _MOST_PAIRS // len(theirs))):
        distances = _squared_distances(some, theirs)
        least = distances.min(1, keepdims=True)
        near = distances <= 1.5 * least + rounding
        is_copy |= near.any(0)
        start = picked[-1] + 1 if picked else 0
        stop = len(theirs) - (len(ours) - len(picked) - len(some))  # later slices need places too
        _, columns = _align(np.where(near, least, distances)[:, start:stop])
        picked += [start + column for column in columns]
    copies = is_copy.nonzero()[0].tolist()
    return _with(first, dim, picked), [_with(region, dim, copies) for region, _ in regions]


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
