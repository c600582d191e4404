"""A test is a series of attempts. The last one that runs decides it."""

from typing import NamedTuple, Protocol

from rankwise.launch.outcome import Outcome
from rankwise.verdict.injected import Injection


class Variation(NamedTuple):
    """What sets one attempt of a test apart from its others."""

    seed: int
    note: str = ""  # for the report of a failure
    injection: Injection | None = None


class Series(Protocol):
    """Chooses each attempt, by what came of the one before."""

    def first(self) -> Variation: ...

    def after(self, outcome: Outcome) -> Variation | None:
        """The next attempt, or None if this outcome is the test's."""


class Schedules:
    """Tries `count` seeds in a row, up to the first that does not pass."""

    def __init__(self, seed: int, count: int) -> None:
        self._seed, self._count = seed, count
        self._tried = 0

    def first(self) -> Variation:
        return self._next()

    def after(self, outcome: Outcome) -> Variation | None:
        return self._next() if outcome.passed and self._tried < self._count else None

    def _next(self) -> Variation:
        seed = self._seed + self._tried
        self._tried += 1
        note = f"This was schedule {self._tried} of {self._count}." if self._count > 1 else ""
        return Variation(seed, note)
