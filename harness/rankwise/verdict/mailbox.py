"""Pairs the sends and receives that share a group, a receiver and a tag.

Messages of one sender pair in order. A receive from any source complicates that, as its sender is
known only once it has been waited for. Until then, the receives behind it stay unpaired.
"""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Iterator

from rankwise.verdict.meeting import Arrival, Meeting, Need

Queues = defaultdict[int, deque[Meeting]]  # by sender, oldest first


class Mailbox:
    """Holds unpaired messages, each as a meeting with one arrival."""

    def __init__(self) -> None:
        self._sends: Queues = defaultdict(deque)
        self._receives: Queues = defaultdict(deque)
        self._from_any: deque[Meeting] = deque()
        # For a receive from any source whose sender is known: the rank's next ticket by then.
        self._heard_at: dict[Meeting, int] = {}

    def __bool__(self) -> bool:
        return bool(self._from_any or any(self._sends.values()) or any(self._receives.values()))

    def file(self, message: Meeting) -> None:
        insort(self._queue_of(message.first), message, key=_ticket)

    def remove(self, message: Meeting) -> None:
        self._queue_of(message.first).remove(message)

    def name_sender(self, receive: Meeting, sender: int, next_ticket: int) -> None:
        """Turn a receive from any source into one from the rank that it heard from."""
        self.remove(receive)
        arrival = receive.first
        entered = arrival.entered._replace(signature=arrival.signature._replace(peer=sender))
        receive.arrivals[arrival.rank] = arrival._replace(entered=entered)
        self._heard_at[receive] = next_ticket
        self.file(receive)

    def senders(self) -> list[int]:
        return list(self._sends)

    def take_pairs(self, sender: int) -> Iterator[tuple[Meeting, Meeting]]:
        """Remove each (send, receive) of this sender that is now known to belong together."""
        sends, receives = self._sends[sender], self._receives[sender]
        while sends and receives and not self._is_behind_any(receives[0]):
            send = sends.popleft()
            receive = self._receive_for(send.first, receives)
            receives.remove(receive)
            self._heard_at.pop(receive, None)
            yield send, receive

    def need(self, message: Meeting) -> Need | None:
        """Who must still make a call for this message to move. None if it may have moved."""
        arrival = message.first
        peer = arrival.signature.peer
        if peer is None:
            sends = sum(map(len, self._sends.values()))
            return None if self._from_any.index(message) < sends else _any_sender(message)
        if not self._from_any:
            return Need([peer])
        if arrival.signature.op == "send":
            return None
        has_send = self._receives[peer].index(message) < len(self._sends[peer])
        return None if has_send else Need([peer])

    def leftovers(self, receiver: int) -> dict[Meeting, Need]:
        """What counting shows to be left over, where `need` cannot tell which message that is."""
        if not self._from_any:
            return {}
        spare = []
        for sender, sends in self._sends.items():
            spare += list(sends)[len(self._receives[sender]) :]
        if len(spare) > len(self._from_any):
            return {send: Need([receiver]) for send in spare}
        return {each: _any_sender(each) for each in list(self._from_any)[len(spare) :]}

    def _queue_of(self, arrival: Arrival) -> deque[Meeting]:
        signature = arrival.signature
        if signature.op == "send":
            return self._sends[arrival.rank]
        return self._from_any if signature.peer is None else self._receives[signature.peer]

    def _is_behind_any(self, receive: Meeting) -> bool:
        return bool(self._from_any) and _ticket(self._from_any[0]) < _ticket(receive)

    def _receive_for(self, send: Arrival, receives: deque[Meeting]) -> Meeting:
        """The oldest, unless it was from any source and a named one overtook it.

        Of two receives that are both pending when a send comes, gloo serves the one that names the
        sender. A barrier between the two ranks' calls shows which came first. Without one,
        either may have happened, and the ranks get the benefit of the doubt.
        """
        oldest = receives[0]
        if oldest not in self._heard_at:
            return oldest
        named = next((each for each in receives if each not in self._heard_at), None)
        if named is None or _ticket(named) >= self._heard_at[oldest]:
            return oldest
        if named.first.after != send.after:
            return named if named.first.after < send.after else oldest
        return named if agree(send, named.first) and not agree(send, oldest.first) else oldest


def agree(send: Arrival, receive: Arrival) -> bool:
    """Whether a message fits. Its shape does not travel."""
    if not (send.checked and receive.checked):
        return True
    if send.signature.memory.terms != receive.signature.memory.terms:
        return False
    sent, expected = send.signature.tensors, receive.signature.tensors
    return [(t.dtype, t.numel) for t in sent] == [(t.dtype, t.numel) for t in expected]


def _any_sender(receive: Meeting) -> Need:
    others = [rank for rank in receive.group.members if rank not in receive.arrivals]
    return Need(others, any_one=True)


def _ticket(message: Meeting) -> int:
    return message.first.ticket
