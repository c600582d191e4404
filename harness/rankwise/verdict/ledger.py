"""Matches the ranks' calls with each other. It keeps only the unmatched ones."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.verdict.events import Entered, Phase
from rankwise.verdict.signature import Group, count_for


class Call(NamedTuple):
    """One rank's arrival at a collective, a send or a receive."""

    rank: int
    ticket: int
    phase: Phase
    entered: Entered


@dataclass(eq=False, slots=True, weakref_slot=True)
class Meeting:
    """The calls that belong together: one position in a group's order, or a send and its recv."""

    group: Group
    position: int | None  # None for point-to-point; 0 for the making of the group
    calls: dict[int, Call] = field(default_factory=dict)

    @property
    def first(self) -> Call:
        return next(iter(self.calls.values()))

    def split_conflicts(self) -> Iterator[tuple[int, int]]:
        """The (sender, receiver) pairs of a complete all-to-all that expect different counts."""
        signatures = [self.calls[rank].entered.signature for rank in self.group.members]
        counts = {side for s in signatures for side in (s.sends, s.receives)}
        if len(counts) == 1 and not isinstance(counts.pop(), tuple):
            return
        for i, sender in enumerate(signatures):
            for j, receiver in enumerate(signatures):
                if count_for(sender.sends, j) != count_for(receiver.receives, i):
                    yield self.group.members[i], self.group.members[j]


class Need(NamedTuple):
    """The ranks that a meeting waits for: all of them, or any one."""

    ranks: Sequence[int]
    any_one: bool = False


@dataclass(slots=True)
class _Mailbox:
    """Unpaired messages to one rank, in one group, with one tag."""

    by_source: dict[int, deque[Meeting]] = field(default_factory=dict)  # all sends, or all recvs
    from_any: list[Meeting] = field(default_factory=list)

    def sends(self) -> int:
        queues = self.by_source.values()
        return sum(len(q) for q in queues if q[0].first.entered.signature.op == "send")


class Ledger:
    def __init__(self, size: int) -> None:
        self.disputed: dict[Meeting, None] = {}  # in the order they were found
        self.last_agreed: dict[Group, Meeting] = {}
        self._pending: list[dict[int, Meeting]] = [{} for _ in range(size)]  # by ticket
        self._tickets = [0] * size
        self._latest: list[Meeting | None] = [None] * size
        self._positions: list[dict[Group, int]] = [{} for _ in range(size)]
        self._collectives: dict[tuple[Group, int], Meeting] = {}
        self._mailboxes: dict[tuple[Group, int, int], _Mailbox] = {}
        self._makings: dict[str, Meeting] = {}

    def __bool__(self) -> bool:
        """Whether any call is unmatched or disputed."""
        return bool(self._collectives or self._mailboxes or self.disputed)

    def enter(self, rank: int, phase: Phase, entered: Entered) -> Meeting:
        call = Call(rank, self._tickets[rank], phase, entered)
        self._tickets[rank] += 1
        place = self._post if entered.signature.op in ("send", "recv") else self._arrive
        meeting = self._latest[rank] = place(call)
        return meeting

    def withdraw(self, rank: int, ticket: int) -> None:
        meeting = self._latest[rank]
        if meeting is None or rank not in meeting.calls or meeting.calls[rank].ticket != ticket:
            return
        if meeting.position is None:
            self._unfile(meeting)
        self.disputed.pop(meeting, None)
        del meeting.calls[rank]
        self._pending[rank].pop(ticket, None)
        if meeting.position is None:
            for call in meeting.calls.values():
                self._post(call, oldest=True)
            return
        if meeting.position:
            self._positions[rank][meeting.group] -= 1
        if self.last_agreed.get(meeting.group) is meeting:
            del self.last_agreed[meeting.group]
        self._collectives.pop((meeting.group, meeting.position), None)
        if meeting.calls:
            self._collectives[meeting.group, meeting.position] = meeting
            for call in meeting.calls.values():
                self._pending[call.rank][call.ticket] = meeting
            if len({call.entered.signature.terms for call in meeting.calls.values()}) > 1:
                self.disputed[meeting] = None

    def receive(self, rank: int, ticket: int, source: int) -> None:
        """Turn a receive from any source into one from the rank that it heard from."""
        if meeting := self._pending[rank].get(ticket):
            self._unfile(meeting)
            call = meeting.first
            signature = call.entered.signature._replace(peer=source)
            self._post(call._replace(entered=call.entered._replace(signature=signature)), True)

    def pending(self, rank: int) -> dict[int, Meeting]:
        """The rank's unmatched and disputed calls, by ticket."""
        return self._pending[rank]

    def need(self, meeting: Meeting) -> Need | None:
        """Who must still make a call for this meeting to take place. None if it may have."""
        members = meeting.group.members
        if meeting.position is not None or meeting in self.disputed:
            absent = [] if meeting.position is None else members
            return Need([rank for rank in absent if rank not in meeting.calls])
        call = meeting.first
        signature, mailbox = call.entered.signature, self._mailboxes[_address(call)]
        # Which send a receive from any source takes is known only once it has been waited for.
        if signature.peer is None:
            if mailbox.from_any.index(meeting) < mailbox.sends():
                return None
            return Need([rank for rank in members if rank != call.rank], any_one=True)
        if signature.op == "send" and mailbox.from_any:
            return None
        return Need([signature.peer])

    def leftovers(self) -> dict[Meeting, Need]:
        """The meetings that are short of a call, given that no more calls will come."""
        meetings = dict.fromkeys(m for pending in self._pending for m in pending.values())
        needs = {meeting: need for meeting in meetings if (need := self.need(meeting))}
        for (_, receiver, _), mailbox in self._mailboxes.items():
            if mailbox.sends() > len(mailbox.from_any) > 0:
                for queue in mailbox.by_source.values():
                    needs.setdefault(queue[-1], Need([receiver]))
        return needs

    def _arrive(self, call: Call) -> Meeting:
        group, signature = call.entered.group, call.entered.signature
        position = 0
        if signature.op != "new_group":
            positions = self._positions[call.rank]
            position = positions[group] = positions.get(group, 0) + 1
        elif len(group.members) > 1 and not group.default:
            # Torch names a group by counting, so two that share a name share their store's keys.
            making = self._makings.setdefault(group.name, Meeting(group, 0))
            making.calls[call.rank] = call
            if making.group != group:
                self.disputed[making] = None
        meeting = self._collectives.get((group, position))
        if meeting is None:
            meeting = self._collectives[group, position] = Meeting(group, position)
        elif meeting.first.entered.signature.terms != signature.terms:
            self.disputed[meeting] = None
        meeting.calls[call.rank] = call
        self._pending[call.rank][call.ticket] = meeting
        if len(meeting.calls) == len(group.members) and meeting not in self.disputed:
            if signature.sends is not None and any(meeting.split_conflicts()):
                self.disputed[meeting] = None
            else:
                del self._collectives[group, position]
                self._settle(meeting)
                # A slow rank's news may complete a call after a later one has been disputed.
                disputes = (m.position or 0 for m in self.disputed if m.group == group)
                if position and all(position < disputed for disputed in disputes):
                    self.last_agreed[group] = meeting
        return meeting

    def _post(self, call: Call, oldest: bool = False) -> Meeting:
        signature = call.entered.signature
        mailbox = self._mailboxes.setdefault(_address(call), _Mailbox())
        source = _source(call)
        queue = mailbox.by_source.get(source) if source is not None else None
        if queue and queue[0].first.entered.signature.op != signature.op:
            meeting = queue[0]
            other = meeting.first.entered.signature
            sure = not mailbox.from_any  # else that receive may have taken this very send
            self._unfile(meeting)
            self._settle(meeting)
            meeting.calls[call.rank] = call
            self._pending[call.rank].pop(call.ticket, None)
            sizes = [[(t.dtype, t.numel) for t in side.tensors] for side in (signature, other)]
            if sure and sizes[0] != sizes[1]:
                self.disputed[meeting] = None
                for each in meeting.calls.values():
                    self._pending[each.rank][each.ticket] = meeting
            return meeting
        meeting = Meeting(call.entered.group, None, {call.rank: call})
        self._pending[call.rank][call.ticket] = meeting
        if source is None:
            mailbox.from_any.append(meeting)
        else:
            queue = mailbox.by_source.setdefault(source, deque())
            queue.insert(0 if oldest else len(queue), meeting)
        return meeting

    def _unfile(self, meeting: Meeting) -> None:
        """Take a message out of its mailbox, if it is still there."""
        call = meeting.first
        mailbox, source = self._mailboxes.get(_address(call)), _source(call)
        if mailbox is None:
            return
        if source is None:
            mailbox.from_any.remove(meeting)
        elif meeting in (queue := mailbox.by_source.get(source, deque())):
            queue.remove(meeting)
            if not queue:
                del mailbox.by_source[source]
        if not (mailbox.by_source or mailbox.from_any):
            del self._mailboxes[_address(call)]

    def _settle(self, meeting: Meeting) -> None:
        for call in meeting.calls.values():
            self._pending[call.rank].pop(call.ticket, None)


def _address(call: Call) -> tuple[Group, int, int]:
    signature = call.entered.signature
    peer = signature.peer
    receiver = peer if signature.op == "send" and peer is not None else call.rank
    return call.entered.group, receiver, signature.tag


def _source(call: Call) -> int | None:
    signature = call.entered.signature
    return call.rank if signature.op == "send" else signature.peer
