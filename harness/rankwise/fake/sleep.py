"""`time.sleep` for ranks: other ranks run meanwhile, in an order that real time cannot change."""

import sys
import time

from rankwise.fake import internal_state, internals
from rankwise.fake.scheduler import Scheduler
from rankwise.patching import patch

# Bound now, since tests patch the clock too.
_real_sleep = time.sleep
_monotonic = time.monotonic

_POLL_INTERVAL = 200e-6

# Kept from one search to the next, as touching every module is slow in a freshly forked process.
_searched: set[str] = set()
_importers: list[object] = []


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
            _importers.append(sys.modules[name])


class Sleeper:
    """Replaces `time.sleep`, in `time` and in every module that has imported it by name."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def install(self) -> None:
        find_importers()
        # A bound method, like a built-in and unlike a function, can be stored on a class.
        replacement = self.sleep
        for module in _importers:
            patch(module, "sleep", replacement, reason="a rank that sleeps must hand over")

    @internals.untraced
    def sleep(self, duration: float, /) -> None:
        # The real function raises the right error for a negative duration, or for NaN.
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
    remainder = end - _monotonic()
    if remainder > 0:
        _real_sleep(remainder)
