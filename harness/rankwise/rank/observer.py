"""Tells the supervisor of one rank's calls, and knows which of them the rank is waiting for."""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from rankwise.rank import torch_internals
from rankwise.rank.channel import encode
from rankwise.rank.frames import Place, Step, describe, find_site, line_at
from rankwise.rank.messages import Span
from rankwise.verdict.events import Entered, Fenced, Received, Unobservable, Withdrawn
from rankwise.verdict.operation import UNOBSERVED, Operation
from rankwise.verdict.signature import Group, signature_of

_MOST_UNWAITED = 10_000


class _Outline(NamedTuple):
    """What a signature needs of a tensor. Each field is the tensor's attribute of that name."""

    dtype: object
    shape: tuple[int, ...]


_outline = attrgetter(*_Outline._fields)


class _Instruction(NamedTuple):
    """The instruction that made a call. C++ code that waits for its own call is still on it."""

    code: CodeType
    offset: int
    ticket: int


@lru_cache(maxsize=4096)
def _entered(
    group: Group, fields: tuple[Any, ...], site: Place, stream: int | None
) -> tuple[Entered, bytes]:
    """Make a call's event and its bytes, from an `Operation`'s fields with outlines for tensors."""
    op, inputs, outputs, *rest = fields
    inputs = [_Outline(*outline) for outline in inputs]
    outputs = [_Outline(*outline) for outline in outputs]
    signature = signature_of(Operation(op, inputs, outputs, *rest), group.members)
    entered = Entered(group, signature, line_at(site), stream=stream)
    return entered, encode(entered)


class Observer:
    """One rank's `Watcher`. Waits are not sent: a probe asks for them, so a call is one message."""

    def __init__(self, rank: int, size: int, write: Callable[[bytes], None]) -> None:
        self.lock = threading.RLock()  # keeps tickets and statuses in the order they are sent
        self.recorders: list[list[Entered]] = []
        # Says whether the test expects the call at hand to fail, which ends the checking.
        self.expects_failure: Callable[[], bool] | None = None
        self.launching: set[int] = set()  # the threads that are handing a call to the backend
        self._rank = rank
        self._size = size
        self._write = write
        self._groups: WeakKeyDictionary[dist.ProcessGroup, Group] = WeakKeyDictionary()
        self._worlds = 0
        self._renumbered = False
        self.begin(trace=False)

    def begin(self, trace: bool) -> None:
        """Start a test. Groups outlive it, and calls do not."""
        self._trace = trace
        self._next_ticket = 0
        self._waits: dict[int, tuple[int, ...]] = {}  # by thread
        self._instructions: dict[int, _Instruction] = {}  # by thread
        self._unwaited: dict[int, tuple[Entered, Place]] = {}  # by ticket
        self._from_any: dict[int, Group] = {}  # by ticket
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
        ranks = _compact(members) if members else range(size)
        return Group(f"{self._worlds}/{name}", ranks, default=not members)

    def follow(self, process_group: dist.ProcessGroup, group: Group) -> None:
        self._groups[process_group] = group

    def group_of(self, process_group: dist.ProcessGroup) -> Group | None:
        """Return the group that the supervisor knows this one as, or None if it is not followed."""
        group = self._groups.get(process_group)
        if group is not None or self._renumbered:
            return group
        # It was made some other way, such as by `split_group`.
        members = torch_internals.members_of(process_group)
        if not members or process_group.name() == "fake":
            return None
        group = self.name_group(process_group.group_name, 0, 0, members)
        if group is not None:
            self.follow(process_group, group)
        return group

    def enter(
        self,
        group: Group,
        operation: Operation,
        caller: FrameType | None = None,
        stream: int | None = None,
    ) -> int:
        """Report a call before it takes effect, and return the ticket that stands for it."""
        if self.expects_failure:
            self._stop_checking_if_expected()
        site, direct = find_site(caller)
        op, inputs, outputs, reduce_op, root, peer, tag, sends, receives = operation
        tensors = tuple(map(_outline, inputs)), tuple(map(_outline, outputs))
        fields = op, *tensors, reduce_op, root, peer, tag, tuple(sends), tuple(receives)
        entered, message = _entered(group, fields, site, stream)
        handling = sys.exc_info()[1]
        if handling is not None:
            _, traceback = describe(handling)
            message = encode(entered._replace(handling=traceback))
        with self.lock:
            ticket = self._next_ticket
            self._next_ticket += 1
            self._write(message)
        if op == "new_group":
            return ticket
        for recorder in self.recorders:
            recorder.append(entered)
        if direct and len(self._unwaited) < _MOST_UNWAITED:
            self._unwaited[ticket] = entered, site
        if op == "recv" and peer is None:
            self._from_any[ticket] = group
        if self._trace:
            self._mark(str(entered.signature), entered.site.place)
        return ticket

    def withdraw(self, ticket: int) -> None:
        self.claimed(ticket)
        self._write(encode(Withdrawn(ticket)))

    def fence(self, ticket: int, stream: int) -> None:
        self._write(encode(Fenced(ticket, stream)))

    def waiting(self, *tickets: int, timed: bool = False) -> "Wait":
        if UNOBSERVED in tickets:
            return Wait(self, ())
        if self.expects_failure:
            self._stop_checking_if_expected()
        for ticket in tickets:
            self._unwaited.pop(ticket, None)
        return Wait(self, () if timed else tickets)

    def claimed(self, ticket: int) -> None:
        self._unwaited.pop(ticket, None)

    def receives_from_any(self, ticket: int) -> bool:
        return ticket in self._from_any

    def received(self, ticket: int, source: int) -> None:
        group = self._from_any.pop(ticket, None)
        if group is not None:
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
        instruction = _Instruction(caller.f_code, caller.f_lasti, ticket)
        self._instructions[threading.get_ident()] = instruction

    def waits_of(self, stacks: Mapping[int, Sequence[Step]]) -> dict[int, tuple[int, ...]]:
        """Return the tickets that each of these threads is waiting for, if any."""
        waits = {}
        for thread, steps in stacks.items():
            tickets = self._waits.get(thread)
            made = self._instructions.get(thread)
            if tickets:
                waits[thread] = tickets
            elif made and any(code is made.code and at == made.offset for code, at, _ in steps):
                waits[thread] = (made.ticket,)
        return waits

    def warn_of_unwaited(self) -> None:
        """Warn once for each line that started a call and never waited for it."""
        by_site = {site: entered for entered, site in self._unwaited.values()}
        for (file, line, _), entered in by_site.items():
            message = (
                f"{entered.signature} was started here and never waited for, so its result may "
                "be unfinished. Call .wait() on the work that it returns."
            )
            warnings.warn_explicit(message, RuntimeWarning, file, line)

    @property
    def left_work(self) -> bool:
        """Whether the next test could meet something of this one's."""
        return bool(self._unwaited or self._waits or self._renumbered)

    def _stop_checking_if_expected(self) -> None:
        expects_failure = self.expects_failure  # another thread may clear it
        if expects_failure and expects_failure():
            self.expects_failure = None
            self._write(encode(Unobservable()))

    def _mark(self, name: str = "", place: str = "") -> None:
        self._write(encode(Span(time.time_ns(), threading.get_ident(), name, place)))


class Wait:
    """Counts this thread as waiting for some tickets while it is entered."""

    __slots__ = ("_observer", "_tickets")

    def __init__(self, observer: Observer, tickets: tuple[int, ...]) -> None:
        self._observer = observer
        self._tickets = tickets

    def __enter__(self) -> None:
        if self._tickets:
            self._observer.set_waits(threading.get_ident(), self._tickets)

    def __exit__(self, *exception: object) -> None:
        if self._tickets:
            self._observer.set_waits(threading.get_ident(), ())


def _compact(members: Sequence[int]) -> Sequence[int]:
    """Return consecutive ranks as a range, which is as small to send for a thousand as for two."""
    consecutive = range(members[0], members[0] + len(members))
    return consecutive if list(members) == list(consecutive) else tuple(members)
