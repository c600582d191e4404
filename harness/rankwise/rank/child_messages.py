"""What a child of `multiprocessing` says of its world, besides the events of its calls."""

from typing import NamedTuple

from rankwise.verdict.events import PhaseEnded, Status


class Terms(NamedTuple):
    """What a child is told as it starts."""

    address: str  # where the watcher listens
    strict: bool = False


class Joined(NamedTuple):
    """The first message on a connection: the child is about to make a default group."""

    world: str  # the same on all ranks that share its store
    rank: int
    size: int
    pid: int


class Probed(NamedTuple):
    """The answer to a probe."""

    status: Status
    idle: bool  # it is back in its launcher's loop, so only the caller can give it more to do


class Raised(NamedTuple):
    """The child's function, or one of its tasks, ended with an exception."""

    end: PhaseEnded


class Left(NamedTuple):
    """The child's function is over, or it has gone on to another world. So its end is no crash."""
