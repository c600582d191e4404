"""Proves which ranks can never go on.

A rank is stuck if each of its threads waits for a call that only stuck or parked ranks could
complete. That needs no common clock: none of them can be the first to move, however old the
news about each is.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.verdict.ledger import Ledger, Meeting, Need
from rankwise.verdict.progress import Progress


@dataclass(frozen=True)
class Standstill:
    still: frozenset[int]  # ranks that will make no more calls: the stuck and the parked
    waits: dict[int, Meeting]  # for each of those that is held up, the meeting that it is held by
    needs: dict[Meeting, Need]

    def awaited(self, rank: int) -> list[int]:
        return [r for r in self.needs[self.waits[rank]].ranks if r in self.still]

    def in_cycles(self) -> list[int]:
        """The waiting ranks, less those that merely queue behind them."""
        waiters = Counter(self.waits.values())
        wanted = Counter(rank for meeting in waiters for rank in self.needs[meeting].ranks)
        ranks = set(self.waits)
        spare = [rank for rank in ranks if not wanted[rank]]
        while spare:
            ranks.remove(rank := spare.pop())
            waiters[meeting := self.waits[rank]] -= 1
            if not waiters[meeting]:
                wanted.subtract(self.needs[meeting].ranks)
                spare += [r for r in self.needs[meeting].ranks if r in ranks and not wanted[r]]
        return sorted(ranks or self.waits)


def find_standstill(ranks: Sequence[Progress], ledger: Ledger, held: bool = True) -> Standstill:
    """Without `held`, as if the ranks that failed or skipped might still make any call."""
    needs: dict[Meeting, Need] = {}
    threads: dict[int, list[list[Meeting]]] = {}
    for rank, progress in enumerate(ranks):
        status = progress.status
        if progress.exited:
            threads[rank] = []
        elif progress.holding and not held:
            continue
        elif status and not status.busy and (status.waits or progress.parked):
            pending = ledger.pending(rank)
            threads[rank] = [[pending[t] for t in wait if t in pending] for wait in status.waits]
            for meeting in (m for thread in threads[rank] for m in thread if m not in needs):
                if need := ledger.need(meeting):
                    needs[meeting] = need

    still = set(threads)
    while True:
        hopeless = {m for m, need in needs.items() if m in ledger.disputed or is_lost(need, still)}
        moving = {r for r in still if any(hopeless.isdisjoint(thread) for thread in threads[r])}
        if not moving:
            break
        still -= moving
    waits = {
        rank: next(meeting for meeting in threads[rank][0] if meeting in hopeless)
        for rank in sorted(still)
        if threads[rank]
    }
    return Standstill(frozenset(still), waits, needs)


def is_lost(need: Need, still: set[int] | frozenset[int]) -> bool:
    """Whether a need cannot be met without a call from one of these ranks."""
    return still.issuperset(need.ranks) if need.any_one else not still.isdisjoint(need.ranks)
