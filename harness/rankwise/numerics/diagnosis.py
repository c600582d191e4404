"""Says how pieces that do not add up to a reference differ from it, as that often names the bug."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rankwise.numerics import layouts
from rankwise.numerics.distance import distance, finite, magnitude
from rankwise.numerics.layouts import Fit, Layout
from rankwise.numerics.pieces import Piece


@dataclass(frozen=True)
class Difference:
    """How the ranks' values differ from the reference's. At most one explanation is set."""

    layout: Layout
    error: float  # the norm of the difference
    wrong: tuple[int, ...]  # the ranks whose part is off
    alike: bool = False  # several ranks hold all of it, with the same values

    missing: float = 0.0  # the share of the reference that no rank holds
    apart: bool = False  # each is near the reference, but replicas differ: `error` is by how much
    not_finite: str = ""  # such as "3 NaN", where the reference has numbers
    reference_not_finite: bool = False
    factor: float | None = None  # the values are the reference's times this
    factors: tuple[tuple[int, float], ...] = ()  # or, for each rank, times its own
    total: str = ""  # their "sum" or "mean" would be the reference,
    total_factor: float = 1.0  # times this,
    total_offset: bool = False  # or but for a term that is the same in every row
    between: bool = False  # it is one number, and some weighted mean of theirs
    reordered: bool = False  # they are the reference's values, in another order

    @property
    def has_pattern(self) -> bool:
        """Whether it differs in a way that rounding never does."""
        patterns = self.missing, self.apart, self.not_finite, self.factors, self.total
        return self.factor is not None or self.reordered or any(patterns)


def diagnose(fit: Fit, allowed: float) -> Difference:
    """`fit` is the plainest layout of the pieces, and it does not agree."""
    alike = len(fit.pieces) > 1 and not fit.layout.cut and not fit.spread[0]
    found = Difference(fit.layout, fit.error, _wrong_ranks(fit, allowed), alike)
    if fit.error <= allowed:
        return replace(found, missing=fit.missing)
    if math.isinf(fit.error):
        return _with_not_finite(found, fit)

    # An explanation must leave much less unexplained than there was, however loose the tolerance.
    close = min(allowed, fit.error / 4)
    factor, explained = _common_factor(fit, close)
    if explained is not None and (fit.reference.numel() > 1 or _is_simple(factor)):
        return replace(found, factor=factor, layout=explained.layout)
    totals = [
        (kind, layouts.best_fit(fit.reference, pieces, close, addends=False))
        for kind, pieces in layouts.totals_of(fit.reference, fit.pieces)
    ]
    for kind, total in totals:
        if total.agrees(close):
            return replace(found, total=kind, layout=replace(found.layout, cut=total.layout.cut))
    if fit.reference.numel() == 1:
        values = [float(piece.values) for piece in fit.pieces]
        return replace(found, between=min(values) < float(fit.reference) < max(values))
    factors = _factor_of_each_rank(fit, close)
    if factors:
        return replace(found, factors=factors)
    for kind, total in totals if found.wrong == found.layout.ranks else ():
        nearly = _as_near_total(replace(found, total=kind), total, close)
        if nearly is not None:
            return nearly
    return replace(found, reordered=_is_reordered(fit, close))


def _parts(fit: Fit) -> list[tuple[tuple[int, ...], torch.Tensor, torch.Tensor]]:
    """The smallest sets of ranks that can be told apart, their values, and the reference's."""
    parts: list[tuple[tuple[int, ...], torch.Tensor, torch.Tensor]] = []
    for piece, expected in fit.pairs():
        if piece.boxes and not piece.pending_sum:
            held = zip(piece.ranks, piece.boxes, strict=True)
            parts += [((rank,), piece.values[box], expected[box]) for rank, box in held]
        else:
            parts.append((piece.ranks, piece.values, expected))
    return parts


def _wrong_ranks(fit: Fit, allowed: float) -> tuple[int, ...]:
    wrong: set[int] = set()
    for ranks, values, expected in _parts(fit):
        if distance(values, expected) > allowed * math.sqrt(values.numel() / fit.reference.numel()):
            wrong.update(ranks)
    return tuple(sorted(wrong))


def _with_not_finite(found: Difference, fit: Fit) -> Difference:
    nans = infinities = 0
    together: Callable[[list[int]], int] = sum if found.layout.cut else max  # replicas count once
    ranks: set[int] = set()
    for holders, values, expected in _parts(fit):
        unexpected = values[expected.isfinite() & ~values.isfinite()]
        nans = together([nans, int(unexpected.isnan().sum())])
        infinities = together([infinities, int(unexpected.isinf().sum())])
        if unexpected.numel():
            ranks.update(holders)
    if not ranks:
        return replace(found, reference_not_finite=not bool(fit.reference.isfinite().all()))
    counts = [f"{count} {what}" for count, what in ((nans, "NaN"), (infinities, "inf")) if count]
    return replace(found, not_finite=" and ".join(counts), wrong=tuple(sorted(ranks)))


def _slope(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """The factor that takes the second of each pair closest to the first."""
    product = sum(float((finite(a).double() * finite(b)).sum()) for a, b in pairs)
    squares = sum(magnitude(b) ** 2 for _, b in pairs)
    return product / squares if squares else 1.0


def _common_factor(fit: Fit, close: float) -> tuple[float, Fit | None]:
    """A factor, and the layout in which the pieces are the reference times that, if any."""
    if not any(piece.values.any() for piece in fit.pieces):
        return 0.0, fit
    for guess in _placings_without_factor(fit, close):
        factor = _slope([(piece.values, expected) for piece, expected in guess.pairs()])
        if factor and replace(guess, pieces=layouts.scaled(fit.pieces, 1 / factor)).agrees(close):
            return factor, guess
    return 1.0, None


def _placings_without_factor(fit: Fit, close: float) -> Iterator[Fit]:
    """Blocks are placed by their values, which a factor misleads, so also place them without it."""
    yield fit
    ratio = layouts.size_ratio(fit.pieces, fit.reference)
    for sign in (1, -1) if fit.layout.cut and ratio else ():
        unscaled = layouts.scaled(fit.pieces, sign / ratio)
        again = layouts.best_fit(fit.reference, unscaled, close, addends=False)
        yield replace(fit, placing=again.placing)


def _is_simple(factor: float) -> bool:
    """Any number is some multiple of another, so only a whole one says something."""
    if not factor:
        return True
    larger = max(abs(factor), 1 / abs(factor))
    return round(larger) > 1 and abs(larger - round(larger)) < 0.02


def _as_near_total(found: Difference, total: Fit, close: float) -> Difference | None:
    factor, explained = _common_factor(total, close)
    if explained is not None and factor:
        return replace(found, total_factor=factor)
    if total.reference.numel() > total.reference.shape[-1]:
        levelled = [_without_offset(piece, expected) for piece, expected in total.pairs()]
        if replace(total, pieces=levelled).agrees(close):
            return replace(found, total_offset=True)
    return None


def _without_offset(piece: Piece, expected: torch.Tensor) -> Piece:
    offset = (piece.values - expected).flatten(0, -2).mean(0)
    return replace(piece, values=piece.values - offset)


def _factor_of_each_rank(fit: Fit, close: float) -> tuple[tuple[int, float], ...]:
    factors: dict[int, float] = {}
    for ranks, values, expected in _parts(fit):
        factor = _slope([(values, expected)])
        if values.numel() == 1 or distance(values, expected * factor) > close:
            return ()
        for rank in ranks:
            if not math.isclose(factors.setdefault(rank, factor), factor, rel_tol=0.02):
                return ()
    return tuple(sorted(factors.items()))


def _is_reordered(fit: Fit, close: float) -> bool:
    # Sorted, any two large samples of one distribution look alike, so a loose match means nothing.
    close = min(close, fit.error / 50)
    ours = torch.cat([piece.values.flatten() for piece in fit.pieces])
    theirs = torch.cat([expected.flatten() for _, expected in fit.pairs()])
    return distance(ours.sort().values, theirs.sort().values) <= close
