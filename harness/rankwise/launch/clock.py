"""Time as a supervisor sees it, so that its tests can bring their own."""

import time
from typing import Protocol


class Clock(Protocol):
    """The `time` module is one."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


REAL_CLOCK: Clock = time
