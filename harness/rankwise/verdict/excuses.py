"""Says when the ranks that have not skipped only wait for one that has."""

from collections.abc import Sequence

from rankwise.verdict.events import Status
from rankwise.verdict.ledger import Ledger
from rankwise.verdict.progress import Progress


def all_wait_for_held(ranks: Sequence[Progress], ledger: Ledger, surely: bool) -> bool:
    """Whether each rank that is not parked waits for a held one, or for a rank that does.

    A wait counts even if it has a time limit. Unless `surely`, so does a wait on a store, and that
    of a rank with another thread at work. Either may still end without the held rank.
    """
    blocked = {rank for rank, progress in enumerate(ranks) if progress.holding}
    others = {rank: progress.status for rank, progress in enumerate(ranks) if not progress.parked}

    def is_blocked(rank: int, status: Status | None) -> bool:
        if status is None or (surely and status.busy):
            return False
        if status.on_store:
            return True
        pending = ledger.pending(rank)
        own_wait = status.waits[0] if status.waits else ()
        needs = (ledger.need(pending[ticket]) for ticket in own_wait if ticket in pending)
        return any(need and need.depends_on(blocked) for need in needs)

    if not (blocked and others):
        return False
    while others:
        newly = [rank for rank, status in others.items() if is_blocked(rank, status)]
        if not newly:
            return False
        for rank in newly:
            blocked.add(rank)
            del others[rank]
    return True
