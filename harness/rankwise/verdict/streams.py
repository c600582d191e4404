"""Finds deadlocks on the device, where NCCL's calls wait while the ranks themselves run ahead.

Waiting for a call only fences the current CUDA stream: what is later issued on it starts once
that call is done. So calls can all be matched, and still wait for each other in a ring.
"""

from collections import OrderedDict
from weakref import WeakKeyDictionary

from rankwise.verdict.ledger import Ledger
from rankwise.verdict.meeting import Meeting

_REMEMBERED = 1024  # a wait for a call that is older than this many fences nothing


class Streams:
    """Knows which calls each call is queued behind, on any rank's stream."""

    def __init__(self, ledger: Ledger) -> None:
        self.ring: list[tuple[int, Meeting]] = []  # each rank, and the call its stream is held by
        self._ledger = ledger
        self._recent: dict[int, OrderedDict[int, Meeting]] = {}
        self._fences: dict[tuple[int, int], list[Meeting]] = {}  # by rank and stream
        self._behind: WeakKeyDictionary[Meeting, list[tuple[int, Meeting]]] = WeakKeyDictionary()

    def issue(self, rank: int, stream: int, meeting: Meeting) -> None:
        """Note a call that starts once the stream's earlier work is done."""
        recent = self._recent.setdefault(rank, OrderedDict())
        recent[meeting.arrivals[rank].ticket] = meeting
        if len(recent) > _REMEMBERED:
            recent.popitem(last=False)
        earlier = [(rank, fence) for fence in self._fences.get((rank, stream), ())]
        behind = self._behind[meeting] = self._behind.get(meeting, []) + earlier
        if len(meeting.arrivals) > 1 and not self.ring:
            self.ring = self._ring_through(meeting)
        behind[:] = [pair for pair in behind if not self._done(pair[1])]

    def fence(self, rank: int, stream: int, ticket: int) -> None:
        """Note that a stream now waits for a call."""
        meeting = self._recent.get(rank, OrderedDict()).get(ticket)
        if meeting is None:
            return
        implied = [fence for _, fence in self._behind.get(meeting, ())]
        fences = self._fences.get((rank, stream), [])
        kept = [fence for fence in fences if fence not in implied and not self._done(fence)]
        self._fences[rank, stream] = [*kept, meeting]

    def held_by(self, rank: int) -> list[Meeting]:
        """The calls that the rank's streams last waited for, and that may not be done."""
        own = (fences for (owner, _), fences in self._fences.items() if owner == rank)
        return [fence for fences in own for fence in fences]

    def _done(self, start: Meeting) -> bool:
        """Whether it is matched, as is all that it is behind. If so, that is forgotten."""
        seen, frontier = {start}, [start]
        while frontier:
            meeting = frontier.pop()
            arrivals = meeting.arrivals.values()
            if any(each.ticket in self._ledger.pending(each.rank) for each in arrivals):
                return False
            fresh = {fence for _, fence in self._behind.get(meeting, ())} - seen
            seen |= fresh
            frontier += fresh
        for meeting in seen:
            self._behind.pop(meeting, None)
        return True

    def _ring_through(self, start: Meeting) -> list[tuple[int, Meeting]]:
        """The waits that lead from a call back to itself, if any do."""
        ways: dict[Meeting, list[tuple[int, Meeting]]] = {start: []}
        frontier = [start]
        while frontier:
            meeting = frontier.pop()
            for rank, fence in self._behind.get(meeting, ()):
                if fence is start:
                    return [*ways[meeting], (rank, fence)]
                if fence not in ways:
                    ways[fence] = [*ways[meeting], (rank, fence)]
                    frontier.append(fence)
        return []
