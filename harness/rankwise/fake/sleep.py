"""`time.sleep` for ranks: other ranks run meanwhile, in an order that real time cannot change."""

import sys
import time

from rankwise.fake import internal_state, internals
from rankwise.fake.scheduler import Scheduler

# Bound now, since tests patch the clock too.
_real_sleep = time.sleep
_monotonic = time.monotonic

_POLL_INTERVAL = 200e-6

# Kept from one search to the next, as touching every module is slow in a freshly forked process.
_searched: set[str] = set()
_importers: list[dict[str, object]] = []


def find_importers() -> None:
    """Note the modules that did `from time import sleep`, which patching `time` would miss."""
    for name in [name for name in sys.modules if name not in _searched]:
        _searched.add(name)
        # Not getattr, which makes lazy modules import things.
        try:
            namespace = object.__getattribute__(sys.modules[name], "__dict__")
        except AttributeError:
            continue
        if namespace.get("sleep") is _real_sleep:
            _importers.append(namespace)


class Sleeper:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def install(self) -> None:
        find_importers()
        # A bound method, like a built-in and unlike a function, can be stored on a class.
        replacement = self.sleep
        for namespace in _importers:
            namespace["sleep"] = replacement

    @internals.untraced
    def sleep(self, duration: float, /) -> None:
        if self._scheduler.caller() is None or not duration >= 0 or internal_state.compiling():
            _real_sleep(duration)
        else:
            _sleep(self._scheduler, max(duration, _POLL_INTERVAL))


def poll_failed(scheduler: Scheduler) -> None:
    """Let the others catch up, so that a loop that polls for their progress ends."""
    _sleep(scheduler, _POLL_INTERVAL)


def _sleep(scheduler: Scheduler, duration: float) -> None:
    end = _monotonic() + duration
    scheduler.block(lambda: False, duration)
    if (remainder := end - _monotonic()) > 0:
        _real_sleep(remainder)
