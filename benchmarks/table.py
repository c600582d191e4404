"""A benchmark's result, as a ratio to a peer that was measured in the same run."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """Seconds for each round. Round i of both sides ran back to back, so they share its noise."""

    work: str
    peer: str
    target: float | None  # the most that our time may be, over the peer's
    ours: list[float]
    theirs: list[float]
    extra_seconds: bool = False  # the target bounds the difference instead of the ratio
    amount: Callable[[float], str] | None = None  # shows one value, if it is not a time

    def cells(self) -> list[str]:
        pairs = zip(self.ours, self.theirs, strict=True)
        scores = [a - b if self.extra_seconds else a / b for a, b in pairs]
        show = _signed_duration if self.extra_seconds else "{:.3g}".format
        score = statistics.median(scores)
        target = "" if self.target is None else show(self.target)
        if self.target is not None and score > self.target:
            target += ", missed"
        return [
            self.work,
            self.peer,
            (self.amount or duration)(statistics.median(self.ours)),
            (self.amount or duration)(statistics.median(self.theirs)),
            f"{show(score)} ({show(min(scores))} to {show(max(scores))})",
            target,
        ]


def interleave(
    ours: Callable[[], float], theirs: Callable[[], float], rounds: int
) -> tuple[list[float], list[float]]:
    """Call two timers in turn, swapping which goes first, and return the seconds of each."""
    times: tuple[list[float], list[float]] = ([], [])
    for round_ in range(rounds):
        for side in (0, 1) if round_ % 2 == 0 else (1, 0):
            times[side].append((ours, theirs)[side]())
    return times


def beside(theirs, *timers, rounds):
    """The seconds of each timer, and then those of the one peer that they took turns with."""
    by_round, peers = interleave(lambda: [timer() for timer in timers], theirs, rounds)
    return *map(list, zip(*by_round, strict=True)), peers


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def _signed_duration(seconds: float) -> str:
    return f"{seconds * 1e3:+.0f} ms"


def show(rows: Iterable[Row]) -> None:
    """Print a Markdown table, a row as soon as it is measured."""
    print("| Work | Peer | Ours | Peer's | Ours to peer's: median (range) | Target |")
    print("|---|---|---|---|---|---|", flush=True)
    for row in rows:
        print("| " + " | ".join(row.cells()) + " |", flush=True)
