"""Lays the pieces of several calls over the calls of the reference, as with micro-batches."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from rankwise.numerics.layouts import Fit, Places, best_fit, can_be_part
from rankwise.numerics.pieces import Piece

# The norm that the difference from a reference may have.
Allowed = Callable[[torch.Tensor], float]
# Some references, each with the pieces that should add up to it.
_Pairs = list[tuple[torch.Tensor, Sequence[Piece]]]


@dataclass(frozen=True)
class Match:
    """The fits of one way to pair calls, up to the first that does not agree."""

    fits: Sequence[Fit]
    agrees: bool
    failed_call: int = 0  # of the reference, where that is known

    @property
    def error(self) -> float:
        return math.hypot(*(fit.error for fit in self.fits))

    @property
    def takes_a_mean(self) -> bool:
        """Of more than a loss."""
        return any(fit.addends == "mean" and fit.reference.numel() > 1 for fit in self.fits)


def match(
    references: Sequence[torch.Tensor],
    pieces: Sequence[Piece],
    allowed: Allowed,
    *,
    addends: bool,
    known: Places | None = None,
    loads: Sequence[int] = (),
) -> Match | None:
    """A pairing that agrees, or else the most telling one. None if the shapes allow none.

    `loads` are the sizes of the inputs of the reference's calls, by which its losses are weighted.
    """
    failures = []
    attempts = _attempts(_pairings(references, pieces, loads), allowed, addends, known)
    for found in attempts:
        if found.agrees:
            return _without_coincidence(found, attempts, allowed)
        failures.append(found)

    def telling(failure: Match) -> tuple[int, bool]:
        last = failure.fits[-1]
        return failure.failed_call, last.error <= allowed(last.reference)

    return max(failures, key=telling, default=None)


def _attempts(
    pairings: Iterator[tuple[_Pairs, bool]], allowed: Allowed, addends: bool, known: Places | None
) -> Iterator[Match]:
    for pairs, in_turn in pairings:
        usable = _with_comparable_shapes(pairs, flat=not addends)
        if not usable:
            continue
        fits = []
        for reference, parts in usable:
            most = allowed(reference)
            fits.append(best_fit(reference, parts, most, addends=addends, known=known))
            if not fits[-1].agrees(most):
                yield Match(fits, False, len(fits) - 1 if in_turn else 0)
                break
        else:
            yield Match(fits, True)


def _without_coincidence(found: Match, later: Iterator[Match], allowed: Allowed) -> Match:
    """As in `layouts.py`: rows that are alike also fit a call that they do not belong to."""
    agreeing = (other for other in later if other.agrees)
    if found.takes_a_mean:
        return next((other for other in agreeing if not other.takes_a_mean), found)
    if all(fit.has_close_replicas(allowed(fit.reference)) for fit in found.fits):
        return found
    return next((other for other in agreeing if other.error <= found.error / 2), found)


def _pairings(
    references: Sequence[torch.Tensor], pieces: Sequence[Piece], loads: Sequence[int]
) -> Iterator[tuple[_Pairs, bool]]:
    """Each pairing, and whether it takes the reference's calls one by one."""
    count = len(references)
    if count == 1:
        yield [(references[0], pieces)], True
        return

    calls = Counter(piece.ranks for piece in pieces)
    if all(made % count == 0 for made in calls.values()):
        shares: list[list[Piece]] = [[] for _ in references]
        for piece in pieces:
            turn, call = divmod(piece.call, max(calls[piece.ranks] // count, 1))
            shares[turn % count].append(replace(piece, call=call))
        yield list(zip(references, shares, strict=True)), True

    # The two sides may have cut one batch in different ways, so join the reference's calls.
    values = [*references, *(piece.values for piece in pieces)]
    if all(each.numel() == 1 for each in values):
        for total in _totals_of_losses(references, loads):
            yield [(total, pieces)], False
    if all(each.dim() == 0 for each in values):
        losses = torch.stack(list(references))
        yield [(losses, [replace(piece, values=piece.values[None]) for piece in pieces])], False
    for dim in range(min(2, *(reference.dim() for reference in references))):
        yield _joined(references, pieces, dim), False


def _totals_of_losses(
    references: Sequence[torch.Tensor], loads: Sequence[int]
) -> Iterator[torch.Tensor]:
    losses = torch.stack([reference.reshape(()) for reference in references])
    if len(set(loads)) > 1:
        yield (losses * losses.new_tensor(loads)).sum() / sum(loads)
    yield losses.mean()
    yield losses.sum()


def _joined(references: Sequence[torch.Tensor], pieces: Sequence[Piece], dim: int) -> _Pairs:
    """Calls whose other dimensions differ, such as the length of a sequence, stay apart."""

    def others(values: torch.Tensor) -> tuple[int, ...]:
        return (*values.shape[:dim], *values.shape[dim + 1 :])

    kinds: dict[tuple[int, ...], list[torch.Tensor]] = {}
    for reference in references:
        kinds.setdefault(others(reference), []).append(reference)
    if len(kinds) == 1:
        return [(torch.cat(list(references), dim), pieces)]
    if {others(piece.values) for piece in pieces} != kinds.keys():
        return []
    return [
        (torch.cat(alike, dim), [piece for piece in pieces if others(piece.values) == kind])
        for kind, alike in kinds.items()
    ]


def _with_comparable_shapes(pairs: _Pairs, *, flat: bool) -> _Pairs:
    """Without what is empty. `flat` lets a parameter be cut after it was flattened."""
    usable: _Pairs = []
    for reference, pieces in pairs:
        pieces = [piece for piece in pieces if piece.values.numel()]
        if not pieces and not reference.numel():
            continue
        if reference.numel() == 1 and all(piece.values.numel() == 1 for piece in pieces):
            pieces = [replace(p, values=p.values.reshape(reference.shape)) for p in pieces]
        elif flat and all(piece.values.dim() == 1 for piece in pieces):
            reference = reference.flatten()
        if not pieces or not all(can_be_part(p.values.shape, reference.shape) for p in pieces):
            return []
        usable.append((reference, pieces))
    return usable
