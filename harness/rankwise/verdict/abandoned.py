"""Finds the calls that can never be matched, because the ranks that they need have finished."""

from collections.abc import Sequence

from rankwise.verdict.events import Scrutiny
from rankwise.verdict.ledger import Ledger
from rankwise.verdict.meeting import Arrival, Meeting, Need
from rankwise.verdict.progress import Progress


def find_abandoned(
    ranks: Sequence[Progress], ledger: Ledger, gone: set[int]
) -> dict[Meeting, Need]:
    """`gone` are the ranks that have finished, and have no thread left to make a call."""
    if not gone:
        return {}
    abandoned = {}
    for meeting, need in ledger.leftovers().items():
        arrivals = meeting.arrivals.values()
        if need.depends_on(gone) and any(_is_in_vain(ranks[each.rank], each) for each in arrivals):
            abandoned[meeting] = need
    return abandoned


def is_any_counted_on(ranks: Sequence[Progress], ledger: Ledger) -> bool:
    """Of ranks that have all finished: whether some unmatched call may yet prove to be in vain."""
    for rank, progress in enumerate(ranks):
        for meeting in ledger.pending(rank).values():
            if progress.status is None or _is_in_vain(progress, meeting.arrivals[rank]):
                return True
    return False


def _is_in_vain(progress: Progress, arrival: Arrival) -> bool:
    """Whether the rank counts on this call. One that it lets time out is the test's business."""
    status, ticket = progress.status, arrival.ticket
    if status is None or arrival.entered.scrutiny is Scrutiny.NONE:
        return False
    if arrival.entered.scrutiny is Scrutiny.TIMED:
        return bool(progress.finished) and ticket in status.undecided
    if any(ticket in tickets for tickets in status.waits):
        return True
    if ticket in progress.given_up:
        return False
    return progress.parked or ticket not in status.undecided
