"""Keeps the interpreter's own threading from freezing the ranks, or mixing them up."""

import contextlib
import functools
import importlib
import os
import threading
from typing import Any
from weakref import WeakKeyDictionary

from rankwise.fake.scheduler import HOST, Scheduler


class Lineage:
    """Tells which rank a thread works for: the one that it is, or the one that started it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._caller = scheduler.caller
        self._scheduler = scheduler
        self._owners: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()

    def install(self) -> None:
        inherited = threading.Thread.start

        @functools.wraps(inherited)
        def start(thread: threading.Thread) -> None:
            self._owners[thread] = self.owner()
            inherited(thread)

        threading.Thread.start = start  # type: ignore[method-assign, assignment]
        os.register_at_fork(after_in_child=self._forked)

    def owner(self) -> int:
        rank = self._caller()
        return self._owners.get(threading.current_thread(), HOST) if rank is None else rank

    def _forked(self) -> None:
        # A DataLoader's worker may ask for its rank, but has nobody to hand over to.
        self._owners[threading.current_thread()] = self.owner()
        self._scheduler.disown_caller()


def hand_over_at_imports(scheduler: Scheduler) -> None:
    """Make a rank give up the turn to wait for a module that another is half-way through."""
    # The lock on each module that is being imported has no public name.
    module_lock = importlib._bootstrap._ModuleLock  # type: ignore[attr-defined]
    inherited_acquire, inherited_release = module_lock.acquire, module_lock.release
    holders: dict[object, int] = {}
    waiters: dict[object, list[int]] = {}

    def acquire(lock: Any) -> object:
        rank = scheduler.caller()
        if rank is None:
            return inherited_acquire(lock)

        def free() -> bool:
            if holders.get(lock, rank) == rank:
                return True
            waiters.setdefault(lock, []).append(rank)
            return False

        if not free():
            scheduler.block(free)
        acquired = inherited_acquire(lock)
        holders[lock] = rank
        return acquired

    def release(lock: Any) -> None:
        inherited_release(lock)
        if scheduler.caller() is not None and lock.owner != threading.get_ident():
            holders.pop(lock, None)
            for rank in waiters.pop(lock, ()):
                scheduler.wake(rank)

    module_lock.acquire, module_lock.release = acquire, release


def unlock_cached_properties() -> None:
    """Before Python 3.12, a rank that hands over inside one holds a lock on all its instances."""
    lock = property(lambda _: contextlib.nullcontext(), lambda *_: None)
    setattr(functools.cached_property, "lock", lock)  # noqa: B010
