"""Numbers one rank's points, and brings about the fault at the one that its attempt aims at."""

import errno
import os
import signal
import threading
from collections.abc import Callable, Iterator
from time import sleep, time  # by name, as tests replace them in `time`

from rankwise.rank import frames
from rankwise.rank.catching import beginning_of, was_caught_by_name
from rankwise.rank.frames import Origin
from rankwise.rank.lost_peers import lost_a_peer
from rankwise.rank.messages import Message
from rankwise.verdict.injected import Block, Cause, Fault, Injection, Raised, Struck, Target

# In the text of an injected error, which is all that is left of one that was sent to another rank.
_MARK = "injected by rankwise"
# Unless a `raise` statement made it, one of these is a slip in the code, whatever went before.
_SLIPS = (ArithmeticError, AttributeError, ImportError, LookupError, NameError, TypeError)


class Injector:
    """One rank's side of one attempt."""

    def __init__(
        self, rank: int, injection: Injection | None, send: Callable[[Message], None]
    ) -> None:
        self.injection = injection  # None where nobody would run the other attempts
        self.block: Block | None = None  # the one that the rank is in
        self.blocks_made = 0
        self._rank, self._send = rank, send
        self._lock = threading.Lock()
        self._points = 0
        self._seconds = 0.0
        self._escaped: BaseException | None = None  # the exception that last left a block

    @property
    def restarts(self) -> int:
        return self.injection.restarts if self.injection else 0

    def announce(self, block: Block) -> None:
        """So that a block that is never entered, or never left, is found to have no point."""
        self.blocks_made += 1
        self._send(block)

    def enter(self, block: Block, seconds: float) -> None:
        if self.block:
            raise RuntimeError(
                "rankwise.inject() blocks cannot be nested, and the one at "
                f"{self.block.site.place} is still open. Put them one after the other."
            )
        self.block, self._seconds = block._replace(earlier=self._points), seconds

    def leave(self, error: BaseException | None) -> None:
        with self._lock:
            block, self.block = self.block, None
        self._escaped = error
        if block:
            self._send(block._replace(points=self._points - block.earlier))

    def reach(self, moment: str, path: str | None = None) -> None:
        """Pass a point. `path` is its file, unless it is a collective or a message."""
        with self._lock:
            block = self.block
            if block is None:
                return
            self._points += 1
            here = Target(self._rank, self._points)
        if self.injection and here == self.injection.target and block.selects(here.point):
            self._strike(block.fault, moment, path)

    def expects(self, error: BaseException) -> bool:
        """Whether an error is only the effect of this attempt's fault."""
        if not (self.injection and self.injection.target):
            return False
        cause = cause_of(error, left_block=False)
        return cause is Cause.INJECTED or (cause is not Cause.BUG and lost_a_peer(error))

    def note_failure(self, error: BaseException) -> None:
        if self.injection and self.injection.target:
            self._send(Raised(cause_of(error, left_block=error is self._escaped), time()))

    def _strike(self, fault: Fault, moment: str, path: str | None) -> None:
        place, _ = frames.find_site(None)
        self._send(Struck(fault, moment, frames.line_at(place), time()))
        if fault is Fault.DELAY:
            sleep(self._seconds)
        elif fault is Fault.KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        elif path is None:
            raise RuntimeError(f"a failure {_MARK}, {moment}")
        else:
            raise OSError(errno.EIO, f"{os.strerror(errno.EIO)} ({_MARK})", path)


def cause_of(error: BaseException, left_block: bool) -> Cause:
    related = list(_related(error))
    if any(map(_is_assertion, related)) or _is_slip(error) or any(map(_hides_a_slip, related)):
        return Cause.BUG
    if any(map(_quotes_the_fault, related)):
        return Cause.INJECTED
    deliberate = isinstance(error, SystemExit) or beginning_of(error).by_raise
    return Cause.GAVE_UP if left_block and deliberate else Cause.OTHER


def _related(error: BaseException) -> Iterator[BaseException]:
    """The error, those that it was raised from or during, and those of a group."""
    waiting: list[object] = [error]
    seen = set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            yield each
            members = getattr(each, "exceptions", ())
            waiting += [each.__cause__, each.__context__]
            waiting += members if isinstance(members, tuple) else ()


def _quotes_the_fault(error: BaseException) -> bool:
    try:
        return _MARK in str(error)
    except Exception:  # its `__str__` is the test's code
        return False


def _is_assertion(error: BaseException) -> bool:
    """`Failed` is what `pytest.fail` and `pytest.raises` raise. This layer cannot import it."""
    names = [base.__name__ for base in type(error).__mro__]
    return "AssertionError" in names or ("Failed" in names and "OutcomeException" in names)


def _is_slip(error: BaseException) -> bool:
    file, by_raise = beginning_of(error)
    if by_raise or not isinstance(error, _SLIPS):
        return False
    return frames.origin(file) not in (Origin.TORCH, Origin.C10D, Origin.PYTHON)


def _hides_a_slip(error: BaseException) -> bool:
    """Whether it took the place of a slip in a handler of the fault, as a `finally` can."""
    hidden = error.__context__
    if hidden is None or not _is_slip(hidden):
        return False
    in_a_handler = any(_quotes_the_fault(each) or lost_a_peer(each) for each in _related(hidden))
    return in_a_handler and not was_caught_by_name(hidden, error)
