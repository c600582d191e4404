"""Matches the ranks' calls with each other. It keeps only the unmatched ones."""

from collections import Counter
from typing import NamedTuple

from rankwise.verdict.events import Entered, Phase, Queue
from rankwise.verdict.mailbox import Mailbox, agree
from rankwise.verdict.meeting import MAKING, Arrival, Meeting, Need
from rankwise.verdict.paths import Partings, is_crossed
from rankwise.verdict.signature import Group
from rankwise.verdict.tags import IgnoredTags


class _Address(NamedTuple):
    """Which mailbox a message goes through."""

    group: Group
    receiver: int
    tag: int | str  # NCCL ignores tags, but a pair's own queue never meets the group's


class Ledger:
    """Collectives meet by their position in a group's order, and messages in a `Mailbox`."""

    def __init__(self, size: int) -> None:
        self.disputed: dict[Meeting, None] = {}  # in the order they were found
        self.last_agreed: dict[Group, Meeting] = {}
        self.partings = Partings()
        self._pending: list[dict[int, Meeting]] = [{} for _ in range(size)]  # by ticket
        self._tickets = [0] * size
        self._latest: list[Meeting | None] = [None] * size
        self._positions: list[dict[Group, int]] = [{} for _ in range(size)]
        self._barriers: Counter[tuple[int, Group]] = Counter()  # by rank and group
        self._collectives: dict[tuple[Group, int], Meeting] = {}
        self._mailboxes: dict[_Address, Mailbox] = {}
        self._makings: dict[str, Meeting] = {}  # by the group's name
        self._ignored_tags = IgnoredTags()

    def __bool__(self) -> bool:
        """Whether any call is unmatched or disputed."""
        return bool(self._collectives or self._mailboxes or self.disputed)

    def enter(self, rank: int, phase: Phase, entered: Entered) -> Meeting:
        ticket = self._tickets[rank]
        self._tickets[rank] += 1
        if entered.signature.op in ("send", "recv"):
            after = self._barriers[rank, entered.group]
            meeting = self._post(Arrival(rank, ticket, phase, entered, after))
        else:
            if entered.signature.op == "barrier":
                self._barriers[rank, entered.group] += 1
            meeting = self._arrive(Arrival(rank, ticket, phase, entered))
        self._latest[rank] = meeting
        return meeting

    def withdraw(self, rank: int, ticket: int) -> None:
        """Take back a rank's latest call, as if it had never been made."""
        meeting = self._latest[rank]
        arrival = meeting.arrivals.get(rank) if meeting else None
        if meeting is None or arrival is None or arrival.ticket != ticket:
            return
        if meeting.is_message:
            self._withdraw_message(meeting, arrival)
        else:
            self._withdraw_collective(meeting, arrival)

    def receive(self, rank: int, ticket: int, source: int) -> None:
        """Note which rank a receive from any source has heard from."""
        receive = self._pending[rank].get(ticket)
        if receive is None:
            return
        address = _address(receive.first)
        mailbox = self._mailboxes[address]
        mailbox.name_sender(receive, source, self._tickets[rank])
        for sender in mailbox.senders():
            for send, its_receive in mailbox.take_pairs(sender):
                self._pair(send, its_receive)
        self._drop_if_empty(address)

    def position(self, rank: int, group: Group) -> int:
        """How many of the group's collectives the rank has entered."""
        return self._positions[rank].get(group, 0)

    def drop_complete_disputes(self) -> None:
        """For ranks that go on after a verdict. Where all arrived, they are still in step."""
        for meeting in [each for each in self.disputed if each.is_message or each.complete]:
            del self.disputed[meeting]
            if meeting.position is not None:
                self._collectives.pop((meeting.group, meeting.position), None)
            self._forget(meeting)

    def pending(self, rank: int) -> dict[int, Meeting]:
        """The rank's unmatched and disputed calls, by ticket."""
        return self._pending[rank]

    def need(self, meeting: Meeting) -> Need | None:
        """Who must still make a call for this meeting to take place. None if it may have."""
        if not meeting.is_message:
            return Need([rank for rank in meeting.group.members if rank not in meeting.arrivals])
        if meeting in self.disputed:
            return Need([])
        return self._mailboxes[_address(meeting.first)].need(meeting)

    def leftovers(self) -> dict[Meeting, Need]:
        """The meetings that are short of a call, given that no more calls will come."""
        meetings = dict.fromkeys(each for pending in self._pending for each in pending.values())
        needs = {}
        for meeting in meetings:
            need = self.need(meeting)
            if need:
                needs[meeting] = need
        for address, mailbox in self._mailboxes.items():
            needs.update(mailbox.leftovers(address.receiver))
        return needs

    # Collectives

    def _arrive(self, arrival: Arrival) -> Meeting:
        group, signature = arrival.entered.group, arrival.entered.signature
        if signature.op == "new_group":
            position = MAKING
            self._compare_members(arrival)
        else:
            positions = self._positions[arrival.rank]
            position = positions[group] = positions.get(group, 0) + 1
        meeting = self._collectives.get((group, position))
        if meeting is None:
            meeting = self._collectives[group, position] = Meeting(group, position)
        if meeting.objects_to(arrival):
            self.disputed[meeting] = None
        meeting.arrivals[arrival.rank] = arrival
        self._pending[arrival.rank][arrival.ticket] = meeting
        if meeting.complete and meeting not in self.disputed:
            if meeting.has_conflicts() or is_crossed(meeting):
                self.disputed[meeting] = None
            else:
                self._agree(meeting, position)
        return meeting

    def _compare_members(self, arrival: Arrival) -> None:
        """Torch names a group by counting, so two that share a name share their store's keys."""
        group = arrival.entered.group
        if group.default or len(group.members) == 1 or not arrival.checked:
            return
        making = self._makings.setdefault(group.name, Meeting(group, MAKING))
        making.arrivals[arrival.rank] = arrival
        if making.group != group:
            self.disputed[making] = None

    def _agree(self, meeting: Meeting, position: int) -> None:
        group = meeting.group
        del self._collectives[group, position]
        self._forget(meeting)
        # A slow rank's news may complete a call after a later one has been disputed.
        for disputed in self.disputed:
            if disputed.group == group and (disputed.position or MAKING) <= position:
                return
        if position != MAKING:
            self.last_agreed[group] = meeting
            self.partings.note(meeting)

    def _withdraw_collective(self, meeting: Meeting, arrival: Arrival) -> None:
        group, position = meeting.group, meeting.position or MAKING
        self._forget(meeting)
        self.disputed.pop(meeting, None)
        self._collectives.pop((group, position), None)
        del meeting.arrivals[arrival.rank]
        if position != MAKING:
            self._positions[arrival.rank][group] -= 1
        if self.last_agreed.get(group) is meeting:
            del self.last_agreed[group]
        if meeting.arrivals:
            self._collectives[group, position] = meeting
            self._keep(meeting)
        if any(map(meeting.objects_to, meeting.arrivals.values())):
            self.disputed[meeting] = None

    # Messages

    def _post(self, arrival: Arrival) -> Meeting:
        """Returns the meeting that the arrival ends up in."""
        message = Meeting(arrival.entered.group, None, {arrival.rank: arrival})
        self._keep(message)
        address = _address(arrival)
        mailbox = self._mailboxes.setdefault(address, Mailbox())
        mailbox.file(message)
        sender = arrival.rank if arrival.signature.op == "send" else arrival.signature.peer
        if sender is None:
            return message
        for send, receive in mailbox.take_pairs(sender):
            # The older meeting stays, as a stream may already wait for it.
            older, newer = (receive, send) if send is message else (send, receive)
            self._pair(older, newer)
            if newer is message:
                message = older
        self._drop_if_empty(address)
        return message

    def _pair(self, kept: Meeting, other: Meeting) -> None:
        """Join a send and its receive, in either order."""
        fits = agree(kept.first, other.first) and self._ignored_tags.fit(kept.first, other.first)
        self._forget(kept)
        self._forget(other)
        kept.arrivals.update(other.arrivals)
        if not fits:
            self.disputed[kept] = None
            self._keep(kept)

    def _withdraw_message(self, message: Meeting, arrival: Arrival) -> None:
        unpaired = arrival.ticket in self._pending[arrival.rank] and message not in self.disputed
        if unpaired:
            self._mailboxes[_address(arrival)].remove(message)
            self._drop_if_empty(_address(arrival))
        self._forget(message)
        self.disputed.pop(message, None)
        del message.arrivals[arrival.rank]
        for other in message.arrivals.values():
            unpaired_again = self._post(other)
            if self._latest[other.rank] is message:  # its backend may refuse it too
                self._latest[other.rank] = unpaired_again

    def _drop_if_empty(self, address: _Address) -> None:
        if not self._mailboxes[address]:
            del self._mailboxes[address]

    # The ranks' pending calls

    def _keep(self, meeting: Meeting) -> None:
        for arrival in meeting.arrivals.values():
            self._pending[arrival.rank][arrival.ticket] = meeting

    def _forget(self, meeting: Meeting) -> None:
        for arrival in meeting.arrivals.values():
            self._pending[arrival.rank].pop(arrival.ticket, None)


def _address(arrival: Arrival) -> _Address:
    signature = arrival.signature
    receiver = arrival.rank
    if signature.op == "send" and signature.peer is not None:
        receiver = signature.peer
    entered = arrival.entered
    if entered.stream is None:
        return _Address(entered.group, receiver, signature.tag)
    return _Address(entered.group, receiver, "pair" if entered.queue is Queue.PAIR else "group")
