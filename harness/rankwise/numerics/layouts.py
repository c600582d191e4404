"""Decides whether the ranks' pieces add up to a reference, and in which layout. Pure functions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import torch

from rankwise.numerics import placing
from rankwise.numerics.distance import distance, magnitude
from rankwise.numerics.pieces import Piece
from rankwise.numerics.placing import Place, Placing

# The place of each piece, by its label.
Places = Mapping[tuple[object, ...], Place]

# Replicas round alike, so they may differ by only this share of what each may from the reference.
REPLICAS_SHARE = 0.5


@dataclass(frozen=True)
class Layout:
    """How some ranks hold a value."""

    ranks: tuple[int, ...]
    dims: int  # of the value
    cut: tuple[int, ...] = ()
    interleaved: bool = False
    addends: str = ""  # "sum" or "mean", if that is what the pieces are the terms of
    pending_sum: bool = False  # a distributed tensor says that it is partial
    calls: int = 1  # the most that a rank made


@dataclass(frozen=True, eq=False)
class Fit:
    """One way to lay pieces over a reference, and how well it does."""

    reference: torch.Tensor
    pieces: Sequence[Piece]  # added up already, if they were addends
    placing: Placing
    addends: str = ""
    calls: int = 1
    errors: Sequence[float] = field(init=False)
    missing: float = field(init=False)

    def __post_init__(self) -> None:
        errors = []
        measured: dict[tuple[int, str], float] = {}  # equal replicas may be one tensor
        for piece, place in zip(self.pieces, self.placing.places, strict=True):
            key = id(piece.values), str(place)
            if key not in measured:
                measured[key] = distance(piece.values, self.reference[place])
            errors.append(measured[key])
        object.__setattr__(self, "errors", errors)
        object.__setattr__(self, "missing", self.placing.missing(self.reference.shape))

    def pairs(self) -> Iterator[tuple[Piece, torch.Tensor]]:
        """Each piece, and what it should be."""
        for piece, place in zip(self.pieces, self.placing.places, strict=True):
            yield piece, self.reference[place]

    @property
    def error(self) -> float:
        """The norm of the whole difference, where the worst replica stands for each place."""
        worst: dict[str, float] = {}
        for place, error in zip(self.placing.places, self.errors, strict=True):
            worst[str(place)] = max(error, worst.get(str(place), 0.0))
        return math.hypot(*worst.values())

    @cached_property
    def spread(self) -> tuple[float, tuple[int, ...]]:
        """The norm of the difference between replicas, and the ranks that are not as the first."""
        first: dict[str, Piece] = {}
        worst: dict[str, float] = {}
        apart: list[int] = []
        for piece, place in zip(self.pieces, map(str, self.placing.places), strict=True):
            other = first.setdefault(place, piece)
            if other.values is not piece.values and not torch.equal(other.values, piece.values):
                worst[place] = max(worst.get(place, 0.0), distance(piece.values, other.values))
                apart += piece.ranks
        return math.hypot(*worst.values()), tuple(sorted(set(apart)))

    def agrees(self, allowed: float) -> bool:
        return self.error <= allowed and not self.missing

    def has_close_replicas(self, allowed: float) -> bool:
        return self.spread[0] <= allowed * REPLICAS_SHARE

    @property
    def places(self) -> Places:
        return {p.label: place for p, place in zip(self.pieces, self.placing.places, strict=True)}

    @property
    def layout(self) -> Layout:
        parts = [piece.values for piece in self.pieces]
        cut = set(placing.cut_dimensions(self.reference.shape, parts))
        return Layout(
            ranks=tuple(sorted({rank for piece in self.pieces for rank in piece.ranks})),
            dims=self.reference.dim(),
            cut=tuple(sorted(cut.union(*(piece.cut for piece in self.pieces)))),
            interleaved=any(_has_gaps(span) for place in self.placing.places for span in place),
            addends=self.addends,
            pending_sum=any(piece.pending_sum for piece in self.pieces),
            calls=self.calls,
        )


def can_be_part(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) == len(whole) and all(a <= b for a, b in zip(shape, whole, strict=True))


def best_fit(
    reference: torch.Tensor,
    pieces: Sequence[Piece],
    allowed: float,
    *,
    addends: bool,
    known: Places | None = None,
) -> Fit:
    """A layout that is within `allowed` of the reference, or else the plainest.

    `known` are places that an earlier value, such as the gradient's parameter, has settled.
    """
    calls = 1 + max(piece.call for piece in pieces)
    if known is not None and known.keys() == {piece.label for piece in pieces}:
        return Fit(reference, pieces, Placing([known[piece.label] for piece in pieces]))

    failed = []
    for fit in _fits(reference, pieces, allowed, addends, calls):
        if fit.agrees(allowed):
            return _without_coincidence(fit, pieces, allowed)
        if not fit.addends:
            failed.append(fit)
    # Pieces that are right, but leave a gap, say more than a guess at their order does.
    return next((fit for fit in failed if fit.error <= allowed), failed[0])


def totals_of(
    reference: torch.Tensor, pieces: Sequence[Piece]
) -> Iterator[tuple[str, Sequence[Piece]]]:
    """The sums and means that groups of pieces could be the terms of."""
    for groups in groupings(pieces):
        if all(_are_copies(group) for group in groups) and not _is_constant(reference):
            continue  # replicas that are too small by the number of ranks are no addends
        sums = [_total(group, [1.0] * len(group)) for group in groups]
        # A sum over one dimension of a mesh may be a mean over another, or repeated along it.
        size = len(groups[0])
        divisors = [n for n in range(1, size + 1) if size % n == 0]
        ratio = size_ratio(sums, reference)
        divisor = min(divisors, key=lambda n: abs(n - ratio))
        yield ("sum", sums) if divisor == 1 else ("mean", scaled(sums, 1 / divisor))
        if any(len({piece.load for piece in group}) > 1 for group in groups):
            yield "mean", [_total(group, _shares(group)) for group in groups]


def groupings(pieces: Sequence[Piece]) -> Iterator[list[list[Piece]]]:
    """Each way to group pieces as a dimension of a mesh would, with or without their calls."""
    holders = sorted({piece.ranks for piece in pieces})
    position = {ranks: index for index, ranks in enumerate(holders)}
    count = len(holders)
    seen = set()
    for size in (n for n in range(1, count + 1) if count % n == 0):
        for stride in (n for n in range(1, count // size + 1) if count % (n * size) == 0):
            for across_calls in (False, True):
                groups: dict[object, list[Piece]] = {}
                for piece in pieces:
                    index = position[piece.ranks]
                    key = index // (stride * size), index % stride, across_calls or piece.call
                    groups.setdefault(key, []).append(piece)
                members = frozenset(map(frozenset, groups.values()))
                alike = all(len({p.values.shape for p in g}) == 1 for g in groups.values())
                if alike and len(groups) < len(pieces) and members not in seen:
                    seen.add(members)
                    yield list(groups.values())


def scaled(pieces: Sequence[Piece], factor: float) -> list[Piece]:
    return [replace(piece, values=piece.values * factor) for piece in pieces]


def size_ratio(pieces: Sequence[Piece], reference: torch.Tensor) -> float:
    """How many times larger the pieces' typical element is than the reference's."""
    ours = math.hypot(*(magnitude(piece.values) for piece in pieces))
    theirs = magnitude(reference)
    count = sum(piece.values.numel() for piece in pieces)
    return ours / theirs * math.sqrt(reference.numel() / count) if theirs else 1.0


def _fits(
    reference: torch.Tensor, pieces: Sequence[Piece], allowed: float, addends: bool, calls: int
) -> Iterator[Fit]:
    """Every layout that is worth measuring, the cheapest to find first."""
    readings = []
    for kind, terms in chain([("", pieces)], totals_of(reference, pieces) if addends else ()):
        readings.append((kind, terms))
        for found in placing.as_blocks(reference, [term.values for term in terms], allowed):
            yield Fit(reference, terms, found, kind, calls)
    for kind, terms in readings:
        yield from _with_gaps(reference, terms, allowed, kind, calls)


def _with_gaps(
    reference: torch.Tensor, pieces: Sequence[Piece], allowed: float, addends: str, calls: int
) -> Iterator[Fit]:
    for found in placing.with_gaps(reference, [piece.values for piece in pieces], allowed):
        yield Fit(reference, pieces, found, addends, calls)


def _without_coincidence(fit: Fit, pieces: Sequence[Piece], allowed: float) -> Fit:
    """Slices that are within the tolerance of one another fit in wrong places too.

    They then pass for the terms of a mean, or for replicas that differ.
    """
    if fit.addends == "mean":
        as_parts = _with_gaps(fit.reference, pieces, allowed, "", fit.calls)
        fit = next((other for other in as_parts if other.agrees(allowed)), fit)
    if fit.has_close_replicas(allowed):
        return fit
    # Only a much nearer layout will do, as a replica that is wrong may fit other slices as well.
    others = _with_gaps(fit.reference, fit.pieces, allowed, fit.addends, fit.calls)
    nearer = (other for other in others if other.agrees(fit.error / 2))
    return min(nearer, key=lambda other: other.error, default=fit)


def _total(group: Sequence[Piece], weights: Sequence[float]) -> Piece:
    total = torch.zeros_like(group[0].values)
    for piece, weight in zip(group, weights, strict=True):
        if weight:  # the mean of no rows is NaN
            total.add_(piece.values, alpha=weight)
    ranks = tuple(sorted({rank for piece in group for rank in piece.ranks}))
    return Piece(ranks, total, group[0].call)


def _shares(group: Sequence[Piece]) -> list[float]:
    whole = sum(piece.load for piece in group)
    return [piece.load / max(whole, 1) for piece in group]


def _are_copies(group: Sequence[Piece]) -> bool:
    return all(torch.equal(piece.values, group[0].values) for piece in group[1:])


def _is_constant(values: torch.Tensor) -> bool:
    return bool(values.min() == values.max())


def _has_gaps(span: slice | list[int]) -> bool:
    if isinstance(span, slice):
        return span.step not in (None, 1)
    return span[-1] - span[0] >= len(span)
