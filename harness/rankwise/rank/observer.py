"""Tells the supervisor of one rank's calls, and knows which of them the rank is waiting for."""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rankwise.rank import torch_internals
from rankwise.rank.channel import encode
from rankwise.rank.frames import Origin, Place, Step, describe, find_site, line_at, origin
from rankwise.rank.messages import Span
from rankwise.verdict.events import Entered, Fenced, Received, Unobservable, Withdrawn
from rankwise.verdict.operation import Operation
from rankwise.verdict.signature import Group, signature_of

UNOBSERVED = -1  # the ticket of a call in a group that is not followed
_MOST_UNWAITED = 10_000


class _Shape(NamedTuple):
    dtype: object
    shape: tuple[int, ...]


class _Origin(NamedTuple):
    """The instruction that made a call. C++ code that waits for its own call is still on it."""

    code: CodeType
    instruction: int
    ticket: int


@lru_cache(maxsize=4096)
def _prepare(group: Group, key: tuple[Any, ...], site: Place) -> tuple[Entered, bytes]:
    op, inputs, outputs, *rest, stream = key
    shapes = ([_Shape(*pair) for pair in side] for side in (inputs, outputs))
    signature = signature_of(Operation._make([op, *shapes, *rest]), group.members)
    entered = Entered(group, signature, line_at(site), stream=stream)
    return entered, encode(entered)


class Observer:
    """A `Watcher`. Waits are not sent: a probe asks for them, so a call costs one message."""

    def __init__(self, rank: int, size: int, write: Callable[[bytes], None]) -> None:
        self.lock = threading.RLock()  # keeps tickets and statuses in the order they are sent
        self.recorders: list[list[Entered]] = []
        # Says whether the test expects the call at hand to fail, which ends the checking.
        self.expects_failure: Callable[[], bool] | None = None
        self.launching: set[int] = set()  # the threads that are handing a call to the backend
        self._rank, self._size, self._write = rank, size, write
        self._groups: WeakKeyDictionary[Any, Group] = WeakKeyDictionary()
        self._worlds = 0
        self._renumbered = False
        self.begin(trace=False)

    def begin(self, trace: bool) -> None:
        self._trace = trace
        self._count = 0
        self._waits: dict[int, tuple[int, ...]] = {}  # by thread
        self._origins: dict[int, _Origin] = {}
        self._unwaited: dict[int, tuple[Entered, Place]] = {}
        self._from_any: dict[int, Group] = {}
        self.recorders.clear()

    def name_group(self, name: str, rank: int, size: int, members: Sequence[int]) -> Group | None:
        """Identify a group that is about to be made. No members means the default group."""
        if not members:
            self._worlds += 1  # names start again in each world
            self._renumbered = rank != self._rank or size > self._size
            if self._renumbered:
                self._write(encode(Unobservable()))
        if self._renumbered or (members and self._rank not in members):
            return None
        ranks: Sequence[int] = tuple(members) or range(size)
        if ranks == tuple(span := range(ranks[0], ranks[0] + len(members))):
            ranks = span
        return Group(f"{self._worlds}/{name}", ranks, default=not members)

    def follow(self, process_group: object, group: Group) -> None:
        self._groups[process_group] = group

    def enter(self, group: Any, operation: Operation, stream: int | None = None) -> int:
        known = group if isinstance(group, Group) else self._groups.get(group)
        if known is None and (known := self._adopt(group)) is None:
            return UNOBSERVED
        if self.expects_failure:
            self._excuse()
        caller = sys._getframe(1)
        while origin(caller.f_code.co_filename) is Origin.OURS and caller.f_back:
            caller = caller.f_back
        site, direct = find_site(caller)
        op, inputs, outputs, reduce_op, root, peer, tag, sends, receives = operation
        entered, message = _prepare(
            known,
            (
                op,
                tuple([(tensor.dtype, tensor.shape) for tensor in inputs]),
                tuple([(tensor.dtype, tensor.shape) for tensor in outputs]),
                *(reduce_op, root, peer, tag, tuple(sends), tuple(receives), stream),
            ),
            site,
        )
        if (handling := sys.exception()) is not None:
            message = encode(entered._replace(handling=describe(handling)[1]))
        with self.lock:
            ticket = self._count
            self._count += 1
            self._write(message)
        if op == "new_group":
            return ticket
        for recorder in self.recorders:
            recorder.append(entered)
        if direct and len(self._unwaited) < _MOST_UNWAITED:
            self._unwaited[ticket] = entered, site
        if op == "recv" and peer is None:
            self._from_any[ticket] = known
        if self._trace:
            self._mark(str(entered.signature), entered.site.place)
        return ticket

    def withdraw(self, ticket: int) -> None:
        self.claimed(ticket)
        self._write(encode(Withdrawn(ticket)))

    def fence(self, ticket: int, stream: int) -> None:
        self._write(encode(Fenced(ticket, stream)))

    def waiting(self, ticket: int, *, timed: bool = False) -> "Wait":
        if self.expects_failure and ticket != UNOBSERVED:
            self._excuse()
        self.claimed(ticket)
        return Wait(self, () if timed or ticket == UNOBSERVED else (ticket,))

    def claimed(self, ticket: int) -> None:
        self._unwaited.pop(ticket, None)

    def receives_from_any(self, ticket: int) -> bool:
        return ticket in self._from_any

    def received(self, ticket: int, source: int) -> None:
        if group := self._from_any.pop(ticket, None):
            self._write(encode(Received(ticket, group.members[source])))

    def set_waits(self, thread: int, tickets: tuple[int, ...]) -> None:
        if tickets:
            self._waits[thread] = tickets
        else:
            self._waits.pop(thread, None)
        if self._trace:
            self._mark("wait" if tickets else "")

    def made_by(self, caller: FrameType, ticket: int) -> None:
        """Count this thread as waiting for a call until `caller` moves on."""
        self._origins[threading.get_ident()] = _Origin(caller.f_code, caller.f_lasti, ticket)

    def waits_of(self, stacks: Mapping[int, Sequence[Step]]) -> dict[int, tuple[int, ...]]:
        """The tickets that each of these threads is waiting for, if any."""
        waits = {t: tickets for t in stacks if (tickets := self._waits.get(t))}
        for thread, steps in stacks.items():
            made = self._origins.get(thread)
            if made and any(code is made.code and at == made.instruction for code, at, _ in steps):
                waits.setdefault(thread, (made.ticket,))
        return waits

    def warn_of_unwaited(self) -> None:
        for site, entered in {site: entered for entered, site in self._unwaited.values()}.items():
            message = (
                f"{entered.signature} was started here and never waited for, so its result may "
                "be unfinished. Call .wait() on the work that it returns."
            )
            warnings.warn_explicit(message, RuntimeWarning, site[0], site[1])

    @property
    def left_work(self) -> bool:
        return bool(self._unwaited or self._waits or self._renumbered)

    def _excuse(self) -> None:
        if (expects_failure := self.expects_failure) and expects_failure():
            self.expects_failure = None
            self._write(encode(Unobservable()))

    def _adopt(self, process_group: Any) -> Group | None:
        """Follow a group that was made some other way, such as `split_group`."""
        members = None if self._renumbered else torch_internals.members_of(process_group)
        if not members or process_group.name() == "fake":
            return None
        group = self.name_group(process_group.group_name, 0, 0, members)
        if group:
            self.follow(process_group, group)
        return group

    def _mark(self, name: str = "", place: str = "") -> None:
        self._write(encode(Span(time.time_ns(), threading.get_ident(), name, place)))


class Wait:
    """Counts this thread as waiting for some tickets while it is entered."""

    __slots__ = ("_observer", "_tickets")

    def __init__(self, observer: Observer, tickets: tuple[int, ...]) -> None:
        self._observer, self._tickets = observer, tickets

    def __enter__(self) -> None:
        if self._tickets:
            self._observer.set_waits(threading.get_ident(), self._tickets)

    def __exit__(self, *exception: object) -> None:
        if self._tickets:
            self._observer.set_waits(threading.get_ident(), ())
