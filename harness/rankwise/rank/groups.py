"""Names each of a rank's groups in the same way as its other members do."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rankwise.backends import LONGEST_SHORT_TIMEOUT
from rankwise.rank import torch_internals
from rankwise.verdict.signature import Group


class Followed(NamedTuple):
    """A group whose calls are reported."""

    group: Group
    timed: bool = False  # its timeout is short, so its waits end by themselves

    @classmethod
    def with_timeout(cls, group: Group, timeout: timedelta | None) -> "Followed":
        return cls(group, timeout is not None and timeout <= LONGEST_SHORT_TIMEOUT)


class Groups:
    """The groups of one rank. They outlive a test."""

    def __init__(self, rank: int, size: int, on_renumbering: Callable[[], None]) -> None:
        self.renumbered = False  # its world gives it another number than it started with
        self.has_hashed_names = False
        self._rank, self._size, self._on_renumbering = rank, size, on_renumbering
        self._known: WeakKeyDictionary[object, Followed | None] = WeakKeyDictionary()
        # A world of n is ranks 0 to n-1, so all of them have made as many worlds of that size.
        self._worlds: Counter[int] = Counter()
        self._world: str | None = "0"  # None while its calls are not reported

    def name_world(self, name: str, rank: int, size: int, real: bool) -> Group | None:
        """Identify a default group that is about to be made. None if it will not be followed."""
        self._world = None
        self.renumbered = real and size > 1 and (rank != self._rank or size > self._size)
        if self.renumbered:
            self._on_renumbering()
        elif real and rank == self._rank:
            self._worlds[size] += 1
            self._world = f"{size}.{self._worlds[size]}"
            return Group(f"{self._world}/{name}", range(size), default=True)
        return None

    def forget_world(self, size: int) -> None:
        """Take back the latest world, which could not be made."""
        self._worlds[size] -= 1

    def name_group(self, name: str, members: Sequence[int]) -> Group | None:
        """Identify another group of the current world. None if it will not be followed."""
        if not name.isdecimal():
            self.has_hashed_names = True
        if self._world is None or self._rank not in members:
            return None
        return Group(f"{self._world}/{name}", compact(members))

    def spans_all_ranks(self, group: Group) -> bool:
        return len(group.members) == self._size

    def note(self, carrier: object, followed: Followed | None) -> None:
        """Remember what a process group, or a backend that the test built, is known as."""
        self._known[carrier] = followed

    def note_timeout(self, carrier: object, timeout: timedelta) -> None:
        """A new timeout holds for a group and for its backend alike."""
        followed = self.find(carrier)
        for each, known in list(self._known.items()):
            if followed and known and known.group == followed.group:
                self._known[each] = Followed.with_timeout(known.group, timeout)

    def find(self, carrier: object) -> Followed | None:
        try:
            return self._known[carrier]
        except KeyError:
            pass
        followed = self._known[carrier] = self._identify(carrier)
        return followed

    def _identify(self, carrier: object) -> Followed | None:
        """A backend and the process group that holds it share one order of calls."""
        if not isinstance(carrier, dist.ProcessGroup):
            holders = (each for each in list(self._known) if isinstance(each, dist.ProcessGroup))
            holder = next((each for each in holders if torch_internals.holds(each, carrier)), None)
            return None if holder is None else self._known[holder]
        members = torch_internals.members_of(carrier)
        if members:  # torch made it some other way, such as by `split_group`
            group = self.name_group(carrier.group_name, members)
            return None if group is None else Followed(group)
        held = (each for each in list(self._known) if torch_internals.holds(carrier, each))
        backend = next(held, None)
        return None if backend is None else self._known[backend]


def compact(members: Sequence[int]) -> Sequence[int]:
    """Return consecutive ranks as a range, which is as small to send for a thousand as for two."""
    consecutive = range(members[0], members[0] + len(members))
    return consecutive if list(members) == list(consecutive) else tuple(members)
