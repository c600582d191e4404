"""What communicators need of the way that their ranks run: as processes, or as threads."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class Piece(NamedTuple):
    """What one rank gives another in one call."""

    channel: int
    terms: str
    data: bytes | bytearray


class Inbox(Protocol):
    """One rank's end of a communicator. The network calls it with `lock` held."""

    def receive(self, peer: int, piece: Piece) -> None: ...

    def lose(self, peer: int) -> None:
        """The peer went away without a word, so nothing more will come from it."""

    def advance(self) -> None:
        """Do all that has become possible."""


class Links(Protocol):
    """One rank's connections to the others of a communicator."""

    address: str  # for the others to connect to

    def connect(self, rank: int, addresses: Mapping[int, str]) -> None:
        """Every rank has made its links by now."""

    def send(self, peer: int, piece: Piece) -> None:
        """It never blocks."""

    @property
    def flushed(self) -> bool:
        """Whether all that was sent would arrive even if this process ended."""

    def close(self) -> None: ...


class Network(Protocol):
    """Carries pieces, and blocks ranks."""

    lock: AbstractContextManager[object]  # guards every communicator

    def open(self, inbox: Inbox) -> Links: ...

    def block(self, until: Callable[[], bool], seconds: float | None) -> bool:
        """Wait for a condition that changes as inboxes advance. False if the time ran out."""

    def waker(self) -> Callable[[], None]:
        """A function that has the calling rank, if it is blocked, check its condition again."""

    def let_others_run(self, polling: bool) -> None:
        """The calling rank is about to make a call, or has found one unfinished."""
