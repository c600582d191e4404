"""A crew is the live ranks of one layout, wherever they run."""

from collections.abc import Iterable
from typing import Protocol

from rankwise.rank.messages import Command, Job, Layout, Message

News = list[tuple[int, Message]]  # each with its rank


class Crew(Protocol):
    """All that an attempt needs of its ranks."""

    layout: Layout

    @property
    def intact(self) -> bool:
        """Whether every rank is still there."""

    def begin(self, job: Job) -> None: ...

    def tell(self, command: Command, rank: int | None = None) -> None:
        """Send to one rank, or to all. It never blocks: a rank that does not listen misses out."""

    def poll(self, seconds: float) -> News:
        """Wait at most this long for news. A rank's `Exited` comes after all else from it."""

    def force_statuses(self, ranks: Iterable[int]) -> None:
        """Get a stack out of ranks that cannot answer a probe; it arrives as a `Status`."""

    def end(self) -> None:
        """Kill the ranks and all they started. It may be called again."""
