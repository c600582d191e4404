"""Finds deadlocks on the device, where NCCL's calls wait while the ranks themselves run ahead.

A call starts once these are done: the calls that its CUDA stream has waited for, the one before it
in its queue, and, as NCCL promises no more, the rank's earlier calls in other groups. So calls can
all be matched, and still wait for each other in a ring.
"""

from collections import OrderedDict
from weakref import WeakKeyDictionary

from rankwise.verdict.events import Entered, Queue
from rankwise.verdict.ledger import Ledger
from rankwise.verdict.meeting import Meeting
from rankwise.verdict.signature import Group

_REMEMBERED = 1024  # a wait for a call that is older than this many fences nothing

_QueueId = tuple[Group, int | None]  # and the peer, if it is a pair's own


class Streams:
    """Knows which calls each call is queued behind, on any rank's stream."""

    def __init__(self, ledger: Ledger) -> None:
        self.ring: list[tuple[int, Meeting]] = []  # each rank, and the call its stream is held by
        self._ledger = ledger
        self._recent: dict[int, OrderedDict[int, Meeting]] = {}
        self._fences: dict[tuple[int, int], list[Meeting]] = {}  # by rank and stream
        # By rank: the last call or batch of each queue, and what its latest batch is behind.
        self._tails: dict[int, dict[_QueueId, list[Meeting]]] = {}
        self._before_batch: dict[int, list[Meeting]] = {}
        self._behind: WeakKeyDictionary[Meeting, list[tuple[int, Meeting]]] = WeakKeyDictionary()

    def issue(self, rank: int, entered: Entered, meeting: Meeting) -> None:
        """Note a call that NCCL has queued."""
        recent = self._recent.setdefault(rank, OrderedDict())
        recent[meeting.arrivals[rank].ticket] = meeting
        if len(recent) > _REMEMBERED:
            recent.popitem(last=False)
        # A call that was withdrawn has left its meeting, or comes back to it now.
        ahead = (each for each in self._enqueue(rank, entered, meeting) if rank in each.arrivals)
        earlier = [(rank, each) for each in ahead if each is not meeting]
        behind = self._behind[meeting] = self._behind.get(meeting, []) + earlier
        if len(meeting.arrivals) > 1 and not self.ring:
            self.ring = self._ring_through(meeting)
        behind[:] = [pair for pair in behind if not self._done(pair[1])]
        tails = self._tails[rank]
        for queue in [queue for queue, last in tails.items() if all(map(self._done, last))]:
            del tails[queue]

    def _enqueue(self, rank: int, entered: Entered, meeting: Meeting) -> list[Meeting]:
        """Returns the calls that it is directly behind."""
        tails = self._tails.setdefault(rank, {})
        own = entered.group, entered.signature.peer if entered.queue is Queue.PAIR else None
        if entered.queue is Queue.BATCH:
            tails.setdefault(own, []).append(meeting)
            return self._before_batch.get(rank, [])
        ahead = list(self._fences.get((rank, entered.stream or 0), ()))
        for queue, last in tails.items():
            if queue == own or queue[0] != entered.group:
                ahead += last
        tails[own] = [meeting]
        ahead = self._before_batch[rank] = list(dict.fromkeys(ahead))
        return ahead

    def fence(self, rank: int, stream: int, ticket: int) -> None:
        """Note that a stream now waits for a call."""
        meeting = self._recent.get(rank, OrderedDict()).get(ticket)
        if meeting is None:
            return
        implied = [meeting, *(fence for _, fence in self._behind.get(meeting, ()))]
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
