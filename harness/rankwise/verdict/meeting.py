"""The calls of different ranks that belong together, and whom they still wait for."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.verdict.events import Entered, Phase, Scrutiny
from rankwise.verdict.memory import DEAL_OUT, find_crossing
from rankwise.verdict.signature import Group, Signature, count_for

MAKING = 0  # the position of the making of a group; its collectives count from 1


class Arrival(NamedTuple):
    """One rank's arrival at a collective, a send or a receive."""

    rank: int
    ticket: int
    phase: Phase
    entered: Entered
    after: int = 0  # of a message: how many barriers of its group the rank had entered

    @property
    def signature(self) -> Signature:
        return self.entered.signature

    @property
    def checked(self) -> bool:
        return self.entered.scrutiny is not Scrutiny.NONE


@dataclass(eq=False)
class Meeting:
    """The arrivals at one position in a group's order, or a send and its receive."""

    group: Group
    position: int | None  # None for a message
    arrivals: dict[int, Arrival] = field(default_factory=dict)  # by rank

    @property
    def first(self) -> Arrival:
        return next(iter(self.arrivals.values()))

    @property
    def is_message(self) -> bool:
        return self.position is None

    @property
    def is_collective(self) -> bool:
        return self.position not in (None, MAKING)

    @property
    def complete(self) -> bool:
        """Whether every member of the group has arrived."""
        return len(self.arrivals) == len(self.group.members)

    @property
    def checked(self) -> dict[int, Arrival]:
        """The arrivals that are compared."""
        return {rank: each for rank, each in self.arrivals.items() if each.checked}

    def objects_to(self, arrival: Arrival) -> bool:
        """Whether a call at this collective is wrong by itself, or differs from those before it."""
        if not arrival.checked:
            return False
        signature = arrival.entered.signature
        if signature.memory.misread:
            return True
        for other in self.arrivals.values():
            if other.checked:
                model = other.entered.signature
                return model != signature and model.terms != signature.terms
        return False

    def has_conflicts(self) -> bool:
        """Whether two ranks of a complete collective disagree on what one sends the other."""
        signature = self.first.signature
        if signature.sends is None and signature.op not in DEAL_OUT:
            return False
        if len(self.checked) < len(self.arrivals):
            return False
        return self.crossing() is not None or any(self.split_conflicts())

    def crossing(self) -> tuple[int, int] | None:
        """A sender and a receiver, in a complete collective, whose tensors lie differently."""
        members, signature = self.group.members, self.first.signature
        memories = [self.arrivals[rank].signature.memory for rank in members]
        root = members.index(signature.root) if signature.root in members else None
        places = find_crossing(signature.op, memories, root)
        return None if places is None else (members[places[0]], members[places[1]])

    def split_conflicts(self) -> Iterator[tuple[int, int]]:
        """The (sender, receiver) pairs of a complete all-to-all that expect different counts."""
        members = self.group.members
        signatures = [self.arrivals[rank].signature for rank in members]
        counts = {side for each in signatures for side in (each.sends, each.receives)}
        if len(counts) == 1 and not isinstance(counts.pop(), tuple):
            return
        for i, sender in enumerate(signatures):
            for j, receiver in enumerate(signatures):
                if count_for(sender.sends, j) != count_for(receiver.receives, i):
                    yield members[i], members[j]


class Need(NamedTuple):
    """The ranks that a meeting waits for: all of them, or any one."""

    ranks: Sequence[int]
    any_one: bool = False

    def depends_on(self, ranks: Set[int]) -> bool:
        """Whether it cannot be met without a call from one of these ranks."""
        if self.any_one:
            return all(rank in ranks for rank in self.ranks)
        return not ranks.isdisjoint(self.ranks)
