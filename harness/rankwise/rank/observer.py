"""Tells the supervisor of one rank's calls, and knows which of them the rank is waiting for."""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, get_args

from rankwise.dispatch import own
from rankwise.dispatch.outlines import Traits, outline_of, traits_of
from rankwise.rank.channel import encode
from rankwise.rank.frames import Place, Step, describe, find_site, line_at
from rankwise.rank.groups import Groups
from rankwise.rank.messages import Span
from rankwise.verdict.events import (
    Entered,
    Event,
    Fenced,
    GaveUp,
    Queue,
    Received,
    Scrutiny,
    Stepped,
    Unobservable,
    Withdrawn,
)
from rankwise.verdict.operation import UNOBSERVED, Operation, OwnOp, is_dropped_by_nccl
from rankwise.verdict.signature import Group, on_nccl, signature_of

if TYPE_CHECKING:
    from rankwise.rank.provenance import Locator

_MOST_UNWAITED = 10_000
# These are left out of `calls()` and traces.
_NOT_THE_TESTS = frozenset({"new_group", "connect", "split_group", *get_args(OwnOp)})
_RENUMBERED = (
    "This world gives a rank another number than it started with, or has more ranks than the test, "
    "so rankwise cannot find a mismatch or a deadlock from here on. Pass each rank its own number, "
    "or make the world inside `with rankwise.unchecked():` to accept that."
)
_traits_of: Callable[[Any], Traits] = traits_of  # an operation's tensors are torch's


# The code and the offset that made a call. C++ code that waits for its own call is still there.
_Instruction = tuple[CodeType, int]


@lru_cache(maxsize=4096)
def _entered(
    group: Group,
    fields: tuple[Any, ...],
    site: Place,
    stream: int | None,
    scrutiny: Scrutiny,
    queue: Queue,
) -> tuple[Entered, bytes]:
    """Make a call's event and its bytes, from an `Operation`'s fields with traits for tensors."""
    op, inputs, outputs, *rest = fields
    given, taken = list(map(outline_of, inputs)), list(map(outline_of, outputs))
    signature = signature_of(Operation(op, (), (), *rest), given, taken, group.members)
    if stream is not None:
        signature = on_nccl(signature)
    entered = Entered(group, signature, line_at(site), "", stream, scrutiny, queue)
    return entered, encode(entered)


class Observer:
    """One rank's `Watcher`. Waits are not sent: a probe asks for them, so a call is one message."""

    def __init__(self, rank: int, size: int, write: Callable[[bytes], None]) -> None:
        self.lock = threading.RLock()  # keeps tickets and statuses in the order they are sent
        self.recorders: list[list[Entered]] = []
        # Says whether the test expects the call at hand to fail, which ends the checking.
        self.expects_failure: Callable[[], bool] | None = None
        self.launching: set[int] = set()  # the threads that are handing a call to the backend
        self.groups = Groups(rank, size, on_renumbering=self._note_renumbering)
        self._rank, self._write = rank, write
        self.unchecked_blocks = 0  # how many the rank is in; a wider fixture's outlasts a test
        self.begin(trace=False)

    def begin(self, trace: bool, checked: bool = True) -> None:
        """Start a test. Groups outlive it, and calls do not."""
        self._trace = trace
        self._checked = checked  # whether the supervisor judges its calls, as far as the rank knows
        # Finds where a call comes from. Only a test that needs that pays for it.
        self.locator: Locator | None = None
        self._next_ticket = 0
        self._waits: dict[int, tuple[int, ...]] = {}  # by thread
        self._instructions: dict[int, tuple[_Instruction, int]] = {}  # by thread, with the ticket
        self._unwaited: dict[int, tuple[Entered, Place]] = {}  # by ticket
        self._from_any: dict[int, Group] = {}  # by ticket
        self._polled: set[int] = set()  # the unwaited tickets that the rank has asked about
        self.timed_waits: set[int] = set()  # tickets
        self.callbacks: dict[object, int] = {}  # the ticket of each that has yet to run
        self.store_waits: set[int] = set()  # the threads that wait for a key, with no short limit
        self._may_have_broken_a_group = False  # gloo closes its connections when a call fails
        self.recorders.clear()

    def enter(
        self,
        group: Group,
        operation: Operation,
        caller: FrameType | None = None,
        stream: int | None = None,
        timed: bool = False,
        queue: Queue = Queue.GROUP,
        blameless: bool = False,
    ) -> int:
        """Report a call before it takes effect, and return the ticket that stands for it.

        A `timed` call has a limit of its own, or is in a group with a short one. A `blameless` one
        only lets the others' calls be matched.
        """
        if self.expects_failure:
            self._stop_checking_if_expected()
        site, direct = find_site(caller)
        op, inputs, outputs, reduce_op, root, peer, tag, sends, receives = operation
        tensors = tuple(map(_traits_of, inputs)), tuple(map(_traits_of, outputs))
        fields = op, *tensors, reduce_op, root, peer, tag, tuple(sends), tuple(receives)
        scrutiny = Scrutiny.TIMED if timed else Scrutiny.FULL
        if self.unchecked_blocks or blameless:
            scrutiny = Scrutiny.NONE
            self._may_have_broken_a_group = True
        entered, message = _entered(group, fields, site, stream, scrutiny, queue)
        if self.locator is not None:
            entered = entered._replace(provenance=self.locator.trace_back(caller))
            message = encode(entered)
        if stream is not None and (
            is_dropped_by_nccl(operation) or entered.signature.peer == self._rank
        ):
            self._record(entered)
            return UNOBSERVED  # it meets no other rank
        handling = sys.exc_info()[1]
        if handling is not None:
            _, traceback = describe(handling)
            message = encode(entered._replace(handling=traceback))
        with self.lock:
            ticket = self._next_ticket
            self._next_ticket += 1
            self._write(message)
        if op in _NOT_THE_TESTS:
            return ticket
        self._record(entered)
        if direct and len(self._unwaited) < _MOST_UNWAITED:
            self._unwaited[ticket] = entered, site
        if op == "recv" and peer is None:
            self._from_any[ticket] = group
        if self._trace:
            self._mark(str(entered.signature), entered.site.place, entered.module)
        return ticket

    def stepped(self, event: Stepped) -> None:
        with self.lock:
            self._write(encode(event))

    def tell(self, event: Event) -> None:
        self._write(encode(event))

    def withdraw(self, ticket: int) -> None:
        self.claimed(ticket)
        self._write(encode(Withdrawn(ticket)))

    def give_up(self, tickets: tuple[int, ...]) -> None:
        for ticket in tickets:
            self._may_have_broken_a_group = True
            self._write(encode(GaveUp(ticket)))

    def fence(self, ticket: int, stream: int) -> None:
        self._write(encode(Fenced(ticket, stream)))

    def waiting(self, *tickets: int, timed: bool = False) -> "Wait":
        if UNOBSERVED in tickets:
            return Wait(self, ())
        if self.expects_failure:
            self._stop_checking_if_expected()
        for ticket in tickets:
            self.claimed(ticket)
        return Wait(self, tickets, timed)

    def waiting_on_device(self, tickets: Sequence[int], timed: bool) -> "Wait":
        """A batch may hold calls that were not reported."""
        return self.waiting(*(each for each in tickets if each != UNOBSERVED), timed=timed)

    def claimed(self, ticket: int) -> None:
        self._unwaited.pop(ticket, None)
        self._polled.discard(ticket)

    def polled(self, ticket: int, completed: bool) -> None:
        """Note that the rank asked about a call. It counts on an incomplete one, as on a wait."""
        if completed:
            self.claimed(ticket)
        else:
            self._polled.add(ticket)

    @property
    def undecided(self) -> frozenset[int]:
        """The tickets that the rank is waiting for with a time limit, or may yet."""
        return frozenset(self._unwaited).difference(self._polled).union(self.timed_waits)

    @property
    def checking(self) -> bool:
        return not self.unchecked_blocks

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
        self._instructions[threading.get_ident()] = (caller.f_code, caller.f_lasti), ticket

    def waits_of(self, stacks: Mapping[int, Sequence[Step]]) -> dict[int, tuple[int, ...]]:
        """Return the tickets that each of these threads is waiting for, if any."""
        waits = {}
        for thread, steps in stacks.items():
            tickets = self._waits.get(thread)
            made = self._instructions.get(thread)
            if tickets:
                waits[thread] = tickets
            elif made:
                (code, offset), ticket = made
                if any(each is code and at == offset for each, at, _ in steps):
                    waits[thread] = (ticket,)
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
        if self._unwaited or self._waits or self._may_have_broken_a_group:
            return True
        return self.groups.renumbered or self.groups.has_hashed_names

    def _record(self, entered: Entered) -> None:
        for recorder in self.recorders:
            recorder.append(entered)

    def _stop_checking_if_expected(self) -> None:
        expects_failure = self.expects_failure  # another thread may clear it
        if expects_failure and expects_failure():
            self.expects_failure = None
            self._stop_checking()

    def _note_renumbering(self) -> None:
        if self._checked and self.checking:
            (file, line, _), _ = find_site(None)
            # Not `warn`, which under `-W error` would fail a program that may well be right.
            warnings.showwarning(RuntimeWarning(_RENUMBERED), RuntimeWarning, file, line)
        self._stop_checking()

    def _stop_checking(self) -> None:
        self._checked = False
        self._write(encode(Unobservable()))

    def _mark(self, name: str = "", place: str = "", module: str = "") -> None:
        if own.asker.get() is None:
            self._write(encode(Span(time.time_ns(), threading.get_ident(), name, place, module)))


class Wait:
    """Counts this thread as waiting for some tickets while it is entered."""

    __slots__ = ("_observer", "_tickets", "_timed")

    def __init__(self, observer: Observer, tickets: tuple[int, ...], timed: bool = False) -> None:
        self._observer = observer
        self._tickets = tickets
        self._timed = timed

    def __enter__(self) -> None:
        if self._timed:
            self._observer.timed_waits.update(self._tickets)
        elif self._tickets:
            self._observer.set_waits(threading.get_ident(), self._tickets)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._observer.give_up(self._tickets)
        if self._timed:
            self._observer.timed_waits.difference_update(self._tickets)
        elif self._tickets:
            self._observer.set_waits(threading.get_ident(), ())
