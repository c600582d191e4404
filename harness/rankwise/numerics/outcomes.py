"""Judges one point, given its values. Pure functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rankwise.numerics import masks, placing, tolerance
from rankwise.numerics.diagnosis import Difference, diagnose
from rankwise.numerics.distance import as_real, distance, magnitude
from rankwise.numerics.layouts import REPLICAS_SHARE, Fit, Layout, Places, totals_of
from rankwise.numerics.pairing import Match, match
from rankwise.numerics.pieces import Piece, assemble
from rankwise.numerics.points import Point
from rankwise.numerics.records import Pass
from rankwise.numerics.sensitivity import epsilon
from rankwise.numerics.tolerance import Allowance, Measure

# For each rank, the values of its records at a point.
Values = Mapping[int, Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Agreed:
    """The ranks' values add up to the reference's."""

    position: int
    layout: Layout
    measure: Measure
    places: Places | None = None  # of a parameter's pieces, if its values settle them
    unsure: bool = False  # a bug could have made its error too


@dataclass(frozen=True)
class Differs:
    """They do not."""

    position: int
    difference: Difference
    norm: float  # of the reference
    allowed: float
    allowance: Allowance
    rounded_to: torch.dtype | None = None  # a dtype that the values seem to have passed through


@dataclass(frozen=True)
class Incomparable:
    """Their shapes fit no layout."""

    position: int


Outcome = Agreed | Differs | Incomparable


def judge(
    point: Point,
    references: Values,
    held: Values,
    allowance: Allowance,
    *,
    known: Places | None = None,
    order: Mapping[str, int],
) -> Outcome:
    """`references` has one rank of each of the point's variants, the judge's own first.

    `order` ranks the parameters by when the reference first used them.
    """
    double = any(record.dtype == torch.float64 for record in (*point.expected, *point.held))
    pieces = [
        Piece((rank,), as_real(values, double=double), call, record.load, record.declared)
        for rank, records in point.pieces.items()
        for call, (record, values) in enumerate(zip(records, held[rank], strict=True))
    ]
    wholes = {
        rank: [as_real(values, double=double) for values in calls]
        for rank, calls in references.items()
    }
    found = _match(point, wholes, pieces, allowance, known, order)
    mask = min(record.mask for record in point.expected)
    if found is not None and found.agrees and _have_the_same_masks(wholes, pieces, mask):
        wholes = {
            rank: [masks.without(values, mask) for values in calls]
            for rank, calls in wholes.items()
        }
        pieces = [replace(piece, values=masks.without(piece.values, mask)) for piece in pieces]
        found = _match(point, wholes, pieces, allowance, known, order)

    if found is None:
        return Incomparable(point.positions[0])
    if not found.agrees:
        return _differs(point, found, allowance)
    return _replicas_differ(point, found, allowance) or _agreed(point, found, allowance)


def _have_the_same_masks(wholes: Values, pieces: Sequence[Piece], mask: float) -> bool:
    """Large values that were computed, and so are not exactly equal, belong in the norm."""
    if math.isinf(mask):
        return False
    theirs = masks.values_in((values for calls in wholes.values() for values in calls), mask)
    return theirs == masks.values_in((piece.values for piece in pieces), mask)


def _match(
    point: Point,
    wholes: Values,
    pieces: Sequence[Piece],
    allowance: Allowance,
    known: Places | None,
    order: Mapping[str, int],
) -> Match | None:
    def attempt(rank: int, parts: Sequence[Piece]) -> Match | None:
        """Against the reference as that rank ran it."""
        addends = point.kind is Pass.FORWARD
        loads = [record.load for record in point.references[rank]]
        return match(
            wholes[rank], assemble(parts), allowance.of, addends=addends, known=known, loads=loads
        )

    first = next(iter(wholes))
    found = attempt(first, pieces)
    if found is None or not found.agrees:
        last = _last_stage(point, pieces, order)
        found = attempt(first, last) if last else found
    if (found is None or not found.agrees) and len(wholes) > 1:
        # A rank may run the reference on its own input, where it needs no other rank's.
        each = []
        for ranks in point.variants():
            own = next(rank for rank in ranks if rank in wholes)
            each.append(attempt(own, [piece for piece in pieces if piece.ranks[0] in ranks]))
        covered = point.pieces.keys() <= point.references.keys()
        if covered and all(one is not None and one.agrees for one in each):
            found = each[0]
    return found


def _last_stage(point: Point, pieces: Sequence[Piece], order: Mapping[str, int]) -> list[Piece]:
    """If this module is spread over the stages of a pipeline, only the last gives its output."""
    holdings = {record.parameters for record in point.held}
    last = max(holdings, key=lambda names: max((order.get(n, -1) for n in names), default=-1))
    if len(holdings) == 1 or any(other & last for other in holdings - {last}):
        return []
    chosen: dict[tuple[int, ...], list[Piece]] = {}
    for piece in pieces:
        if point.pieces[piece.ranks[0]][piece.call].parameters == last:
            calls = chosen.setdefault(piece.ranks, [])
            calls.append(replace(piece, call=len(calls)))
    return [piece for calls in chosen.values() for piece in calls]


def _replicas_differ(point: Point, found: Match, allowance: Allowance) -> Differs | None:
    """Replicas round alike, so they are held closer to one another than to the reference."""
    for fit in found.fits:
        spread, ranks = fit.spread
        if not spread or allowance.dtype is None:
            continue
        if point.kind is Pass.FORWARD and _may_be_own_means(point, fit):
            continue
        norm = magnitude(fit.reference)
        if point.kind in (Pass.EARLIER, Pass.FORWARD, Pass.BACKWARD):
            allowed = allowance.of(fit.reference) * REPLICAS_SHARE
        elif all(piece.values.shape == fit.reference.shape for piece in fit.pieces):
            allowed = tolerance.storing(allowance.dtype) * norm
            allowance = Allowance(allowance.rtol, allowance.dtype)
        else:
            continue  # blocks of a near-constant parameter can pass for replicas
        if spread > allowed:
            difference = Difference(fit.layout, spread, ranks, apart=True)
            return Differs(point.positions[0], difference, norm, allowed, allowance)
    return None


def _may_be_own_means(point: Point, fit: Fit) -> bool:
    """Each rank's loss, or other mean over its own rows, may happen to be near that of all rows."""
    if fit.reference.numel() < tolerance.FEW:
        return True
    whole = sum(record.load for record in point.expected)
    if any(p.load >= whole or p.values.shape != fit.reference.shape for p in fit.pieces):
        return False
    totals = totals_of(fit.reference, fit.pieces)
    means = (terms for kind, terms in totals if kind == "mean")
    return any(
        all(distance(term.values, fit.reference) <= min(fit.errors) / 2 for term in terms)
        for terms in means
    )


def _agreed(point: Point, found: Match, allowance: Allowance) -> Agreed:
    error = found.error
    measure = Measure(error, sum(record.norm**2 for record in point.expected) ** 0.5)
    first = found.fits[0]
    training = point.expected[0].training
    places = None
    if point.kind is Pass.FORWARD and error:
        pairs = [pair for fit in found.fits for pair in fit.pairs()]
        flips = sum(_count_flips(piece.values, expected) for piece, expected in pairs)
        replicas = sum(r.numel() for _, r in pairs) / sum(f.reference.numel() for f in found.fits)
        measure = replace(measure, flips=-int(-flips // max(replicas, 1)))
    elif point.kind is Pass.BACKWARD:
        measure = replace(measure, doubt=tolerance.doubt(first.reference, measure))
    elif training is not None:
        sizes = first.reference.clone()  # where its gradient was 0, the model's may have been noise
        for piece, place in zip(first.pieces, first.placing.places, strict=True):
            sizes[place] = torch.maximum(sizes[place], piece.values)
        doubt = tolerance.doubt_after(training, sizes, measure, allowance.dtype or torch.float32)
        measure = replace(measure, doubt=doubt)
    elif point.kind is Pass.START:
        parts = [piece.values for piece in first.pieces]
        cut = placing.cut_dimensions(first.reference.shape, parts)
        if cut and placing.has_distinct_slices(first.reference, cut):
            places = first.places
    unsure = bool(allowance.unsure) and error > allowance.of(first.reference) - allowance.unsure
    return Agreed(point.positions[0], first.layout, measure, places, unsure)


def _count_flips(ours: torch.Tensor, theirs: torch.Tensor) -> int:
    """numpy compares and counts several times as fast as torch."""
    return int(np.count_nonzero((ours.numpy() > 0) != (theirs.numpy() > 0)))


def _differs(point: Point, found: Match, allowance: Allowance) -> Differs:
    fit = found.fits[-1]
    allowed = allowance.of(fit.reference)
    rounded_to = None
    if point.kind in (Pass.FORWARD, Pass.BACKWARD) and allowance.dtype is not None:
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            finer = epsilon(dtype) > epsilon(allowance.dtype) > 0
            if finer and _fits_in(dtype, fit.pieces[0].values, fit.reference):
                rounded_to = rounded_to or dtype
    return Differs(
        point.positions[min(found.failed_call, len(point.positions) - 1)],
        diagnose(fit, allowed),
        magnitude(fit.reference),
        allowed,
        allowance,
        rounded_to,
    )


def _fits_in(dtype: torch.dtype, values: torch.Tensor, reference: torch.Tensor) -> bool:
    """Whether the values alone are all numbers of `dtype`, as after a reduction in it."""

    def is_exact(tensor: torch.Tensor) -> bool:
        return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)

    return bool(values.any()) and is_exact(values) and not is_exact(reference)
