"""Keeps the interpreter's own threading from freezing the ranks, or mixing them up."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from typing import Any
from weakref import WeakKeyDictionary

from rankwise.fake.scheduler import DRIVER, Scheduler
from rankwise.patching import patch


class ThreadOwners:
    """Tells which rank a thread works for: the one that it is, or the one that started it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._caller = scheduler.caller
        self._scheduler = scheduler
        self._owners: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()

    def install(self) -> None:
        original = threading.Thread.start

        @functools.wraps(original)
        def start(thread: threading.Thread) -> None:
            self._owners[thread] = self.owner()
            original(thread)

        patch(threading.Thread, "start", start, reason="a thread works for the rank that starts it")
        os.register_at_fork(after_in_child=self._forked)

    def owner(self) -> int:
        rank = self._caller()
        if rank is not None:
            return rank
        return self._owners.get(threading.current_thread(), DRIVER)

    def _forked(self) -> None:
        # A DataLoader's worker may ask for its rank, but has nobody to hand over to.
        self._owners[threading.current_thread()] = self.owner()
        self._scheduler.disown_caller()


def hand_over_at_imports(scheduler: Scheduler) -> None:
    """Make a rank give up the turn to wait for a module that another is half-way through."""
    # The lock on each module that is being imported has no public name.
    module_lock = importlib._bootstrap._ModuleLock  # type: ignore[attr-defined]
    original_acquire, original_release = module_lock.acquire, module_lock.release
    holders: dict[object, int] = {}
    waiters: dict[object, list[int]] = {}

    def acquire(lock: Any) -> object:
        rank = scheduler.caller()
        if rank is None:
            return original_acquire(lock)

        def is_free() -> bool:
            if holders.get(lock, rank) == rank:
                return True
            waiters.setdefault(lock, []).append(rank)
            return False

        if not is_free():
            scheduler.block(is_free)
        acquired = original_acquire(lock)
        holders[lock] = rank
        return acquired

    def release(lock: Any) -> None:
        original_release(lock)
        if scheduler.caller() is not None and lock.owner != threading.get_ident():
            holders.pop(lock, None)
            for rank in waiters.pop(lock, ()):
                scheduler.wake(rank)

    reason = "a rank that waited for an import lock would keep the turn"
    patch(module_lock, "acquire", acquire, reason=reason)
    patch(module_lock, "release", release, reason=reason)


def unlock_cached_properties() -> None:
    """Before Python 3.12, a rank that hands over inside one holds a lock on all its instances."""
    if sys.version_info < (3, 12):
        patch(
            functools.cached_property,
            "lock",
            property(lambda self: contextlib.nullcontext(), lambda self, lock: None),
            reason="the next rank to read the property would wait for the lock and keep the turn",
            new=True,  # Python sets it on each property
        )
