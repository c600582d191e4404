"""What a rank and its supervisor say to each other about `rankwise.inject`."""

from collections.abc import Container
from enum import Enum, auto
from typing import NamedTuple

from rankwise.verdict.events import SourceLine


class Fault(Enum):
    """What happens at a point."""

    KILL = "kill"
    ERROR = "error"
    DELAY = "delay"


class Target(NamedTuple):
    """One point of one rank. A rank's points are numbered from 1, through all its blocks."""

    rank: int
    point: int

    def __str__(self) -> str:
        return f"{self.rank}:{self.point}"


class Injection(NamedTuple):
    """An attempt's part in a sweep. With no target, points are only counted."""

    target: Target | None = None
    restarts: int = 0  # the value of `rank_attempt`


class Block(NamedTuple):
    """One use of `inject` on one rank. It is sent when it is made, and again when it is left."""

    serial: int
    site: SourceLine
    fault: Fault
    swept: bool  # whether `rank=` includes this rank
    at: Container[int] | None  # these count from the block's own first point
    earlier: int = 0  # the points of the rank's earlier blocks
    points: int = 0

    def selects(self, point: int) -> bool:
        return self.swept and (self.at is None or point - self.earlier in self.at)

    @property
    def selected(self) -> list[int]:
        return list(filter(self.selects, range(self.earlier + 1, self.earlier + self.points + 1)))


class Struck(NamedTuple):
    """The target has been reached, and its fault comes next."""

    fault: Fault
    moment: str  # such as `before open("1.pt")`
    site: SourceLine
    time: float


class Cause(Enum):
    """What an exception says about the job that it ended."""

    BUG = auto()  # a failed assertion, or a slip such as a NameError
    INJECTED = auto()  # it is the injected error, quotes it, or was raised while handling it
    GAVE_UP = auto()  # a `raise` statement of the job's own, which left the block
    OTHER = auto()


class Raised(NamedTuple):
    """An exception has failed the test, or one of its subtests, in an attempt with a target."""

    cause: Cause
    time: float


class Injected(NamedTuple):
    """What came of an attempt's injection."""

    blocks: tuple[tuple[int, Block], ...] = ()  # each with its rank
    struck: Struck | None = None
    died: bool = False  # of the fault alone, so the job is to start again


InjectionEvent = Block | Struck | Raised
