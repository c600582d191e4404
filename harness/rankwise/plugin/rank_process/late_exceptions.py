"""Finds the exceptions that come after a test's body: in a thread that goes on, or in `__del__`.

Plain pytest lives on, and so sees them later. A rank is killed when its test is over, so it has to
look first. That takes time, and is done only where such an exception would fail the test.
"""

import functools
import gc
import threading
import time
import warnings
from collections.abc import Generator
from weakref import WeakKeyDictionary

import pytest

from rankwise.patching import patch
from rankwise.plugin import pytest_internals
from rankwise.plugin.tasks import Warned
from rankwise.rank import context, frames
from rankwise.rank.context import Rank
from rankwise.rank.idle_threads import may_make_calls
from rankwise.rank.messages import Layout

_MOST_SECONDS = 3.0  # a rank's threads get this long, together
_SECONDS_BETWEEN_LOOKS = 0.02


class LateExceptions:
    """A pytest plugin in the rank."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collections = 0
        self._starters: WeakKeyDictionary[threading.Thread, Rank] = WeakKeyDictionary()

    def prepare(self, layout: Layout) -> None:
        """In a new rank process: note from now on which rank starts each thread."""
        self._shares_process = layout.backend.shares_process
        self._ranks_here = layout.size if self._shares_process else 1
        start = threading.Thread.start

        @functools.wraps(start)
        def note_and_start(thread: threading.Thread) -> None:
            starter = self._starters.get(threading.current_thread(), context.running)
            if starter:
                self._starters[thread] = starter
            start(thread)

        patch(threading.Thread, "start", note_and_start, reason="a rank waits for its own threads")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Function) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        rank = context.this_rank("a ranked test")
        if not rank.cut_short:
            self.look(rank, item)

    def look(self, rank: Rank, item: pytest.Function | None = None) -> None:
        """Raise any such exception, as the warning that pytest makes of it."""
        __tracebackhide__ = True
        if _is_error(pytest.PytestUnhandledThreadExceptionWarning, "Exception in thread"):
            self._wait_for_threads(rank)
        if _is_error(pytest.PytestUnraisableExceptionWarning, "Exception ignored"):
            if item:
                item.funcargs.clear()  # which pytest does a moment later
            self._collect_garbage()
        pytest_internals.warn_of_stray_exceptions(self._config)

    def _wait_for_threads(self, rank: Rank) -> None:
        deadline = time.monotonic() + _MOST_SECONDS
        while True:
            working = self._working_threads(rank)
            if not working or time.monotonic() > deadline:
                break
            if working[0].is_alive():  # else another thread is still starting it
                working[0].join(_SECONDS_BETWEEN_LOOKS)
        for thread in working:
            del self._starters[thread]  # on reused ranks, the next test does not wait again
            # Not raised: the thread may be right to go on, as a wider fixture's server is.
            message = (
                f"the thread {thread.name!r} was still running {_MOST_SECONDS:g} s after the test, "
                "so an exception in it may go unseen. Join it in the test or in a fixture."
            )
            rank.remark(Warned(message, ("builtins", "UserWarning"), __file__, 0))

    def _working_threads(self, rank: Rank) -> list[threading.Thread]:
        """Python itself waits for neither a daemon nor a pool's idle worker."""
        own = [thread for thread in threading.enumerate() if self._starters.get(thread) is rank]
        if not self._shares_process:  # a thread rank is a daemon, and its threads inherit that
            own = [thread for thread in own if not thread.daemon]
        stacks = frames.snapshot() if own else {}
        idle = {ident for ident, stack in stacks.items() if not may_make_calls(stack)}
        return [thread for thread in own if thread.ident not in idle]

    def _collect_garbage(self) -> None:
        """Thread ranks share a heap, so only the last to get here goes through all of it."""
        self._collections += 1
        is_last = self._collections % self._ranks_here == 0
        gc.collect(2 if is_last else 1)


def _is_error(category: type[Warning], text: str) -> bool:
    """Whether a filter may turn such a warning into an error."""
    return any(
        action == "error" and issubclass(category, covered) and (not pattern or pattern.match(text))
        for action, pattern, covered, _, _ in warnings.filters
    )
