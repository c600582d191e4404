"""Proves which ranks can never go on.

A rank is stuck if each of its threads waits for a call that only stuck or parked ranks could
complete. That needs no common clock: none of them can be the first to move, however old the
news about each is.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.verdict.events import Scrutiny
from rankwise.verdict.ledger import Ledger
from rankwise.verdict.meeting import Meeting, Need
from rankwise.verdict.progress import Progress

Wait = list[Meeting]  # what one thread waits for: all of these


@dataclass(frozen=True)
class Standstill:
    """The ranks that will make no more calls, and what holds each of them up."""

    still: frozenset[int]  # the stuck and the parked
    waits: dict[int, Meeting]  # for each of those that is held up, the meeting that it is held by
    needs: dict[Meeting, Need]

    def awaited(self, rank: int) -> list[int]:
        """The still ranks that this one waits for."""
        return [other for other in self.needs[self.waits[rank]].ranks if other in self.still]

    def in_cycles(self) -> list[int]:
        """The waiting ranks, less those that merely queue behind them."""
        waiters = Counter(self.waits.values())
        wanted = Counter(rank for meeting in waiters for rank in self.needs[meeting].ranks)
        remaining = set(self.waits)
        unwanted = [rank for rank in remaining if not wanted[rank]]
        while unwanted:
            rank = unwanted.pop()
            remaining.remove(rank)
            meeting = self.waits[rank]
            waiters[meeting] -= 1
            if not waiters[meeting]:
                needed = self.needs[meeting].ranks
                wanted.subtract(needed)
                unwanted += [other for other in needed if other in remaining and not wanted[other]]
        return sorted(remaining or self.waits)


def find_standstill(
    ranks: Sequence[Progress], ledger: Ledger, count_held: bool = True
) -> Standstill:
    """Without `count_held`, as if the ranks that failed or skipped might still make any call."""
    waits = _waits_of_idle_ranks(ranks, ledger, count_held)
    needs: dict[Meeting, Need] = {}
    for meeting in {each for threads in waits.values() for wait in threads for each in wait}:
        need = ledger.need(meeting)
        if need:
            needs[meeting] = need

    # Suppose that every idle rank is still, and strike out those that could then move.
    still = set(waits)
    while True:
        hopeless = {
            meeting
            for meeting, need in needs.items()
            if meeting in ledger.disputed or need.depends_on(still)
        }
        moving = {rank for rank in still if any(map(hopeless.isdisjoint, waits[rank]))}
        if not moving:
            break
        still -= moving
    held_by = {
        rank: next(meeting for meeting in waits[rank][0] if meeting in hopeless)
        for rank in sorted(still)
        if waits[rank]
    }
    return Standstill(frozenset(still), held_by, needs)


def _waits_of_idle_ranks(
    ranks: Sequence[Progress], ledger: Ledger, count_held: bool
) -> dict[int, list[Wait]]:
    """For each rank with no thread at work, the wait of each thread that has one."""
    waits: dict[int, list[Wait]] = {}
    for rank, progress in enumerate(ranks):
        status = progress.status
        if progress.exited:
            waits[rank] = []
        elif progress.holding and not count_held:
            continue
        elif status and not status.busy and (status.waits or progress.parked):
            pending = ledger.pending(rank)
            # A callback that is still to run is as good as a thread that waits for its call.
            threads = (*status.waits, *((ticket,) for ticket in status.callbacks))
            waits[rank] = [_endless_part(rank, tickets, pending) for tickets in threads]
    return waits


def _endless_part(rank: int, tickets: Sequence[int], pending: dict[int, Meeting]) -> Wait:
    """The meetings of a wait that only the other ranks can end."""
    meetings = (pending[ticket] for ticket in tickets if ticket in pending)
    return [each for each in meetings if each.arrivals[rank].entered.scrutiny is Scrutiny.FULL]
