"""Lends the user's terminal to a rank's debugger or live log."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from rankwise.plugin import pytest_internals


@contextmanager
def lent_terminal(config: pytest.Config) -> Iterator[None]:
    """Suspend pytest's capturing, of standard input too, and pytest-timeout's alarm."""
    manager = config.pluginmanager.getplugin("capturemanager")
    on_main_thread = threading.current_thread() is threading.main_thread()
    alarm = signal.setitimer(signal.ITIMER_REAL, 0) if on_main_thread else None
    try:
        with pytest_internals.capture_suspended(manager):
            yield
    finally:
        if alarm:
            signal.setitimer(signal.ITIMER_REAL, *alarm)
