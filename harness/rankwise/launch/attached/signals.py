"""The signals with which torchrun stops the processes that it launched."""

import os
import signal
import threading
from collections.abc import Callable


class StopSignals:
    """Hands SIGINT and SIGTERM to a function, from now until `release`."""

    def __init__(self, hear: Callable[[signal.Signals], None]) -> None:
        self._hear, self._pid = hear, os.getpid()
        on_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
        self._earlier = {number: signal.signal(number, self._handle) for number in numbers}

    def release(self, others_will_fail: bool) -> None:
        for number, handler in self._earlier.items():
            # When one process exits with an error, torchrun terminates the rest, and they would
            # end with that signal in place of the same code.
            ignore = others_will_fail and number == signal.SIGTERM
            signal.signal(number, signal.SIG_IGN if ignore else handler)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() == self._pid:
            self._hear(signal.Signals(number))
        else:  # a child that an ordinary test has forked
            self.release(others_will_fail=False)
            signal.raise_signal(number)
