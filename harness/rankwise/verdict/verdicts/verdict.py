"""What every kind of failure has."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from rankwise.verdict.events import PHASES, Phase, PhaseEnded, SourceLine
from rankwise.verdict.meeting import Arrival
from rankwise.verdict.progress import Progress
from rankwise.verdict.text import paragraphs

Kind = Literal["error", "crash", "mismatch", "deadlock", "race", "timeout"]
Ranks = Sequence[Progress]


@dataclass(frozen=True)
class Verdict:
    """Why an attempt failed. Its `str()` is the report."""

    kind: Kind
    blamed: tuple[int, ...]
    phase: Phase
    cause: str
    body: str
    lead: PhaseEnded | None = None  # an error's own report, whose traceback goes before the body
    # Of a mismatch or a deadlock, to tell whether the test meant it.
    lines: frozenset[SourceLine] = frozenset()  # that led to the calls at fault
    after_timeout: bool = False  # one of those ranks had caught the error of an earlier wait

    @property
    def headline(self) -> str:
        return f"{self.kind}: {self.cause}"

    def __str__(self) -> str:
        return paragraphs(self.headline, self.lead.traceback if self.lead else "", self.body)


def on_calls(
    kind: Kind,
    ranks: Ranks,
    arrivals: Collection[Arrival],
    blamed: Iterable[int],
    cause: str,
    body: str,
) -> Verdict:
    """The verdict on these calls."""
    phase = phase_at_fault(ranks, (arrival.phase for arrival in arrivals))
    lines = {arrival.entered.site for arrival in arrivals}
    after_timeout = False
    for arrival in arrivals:
        progress = ranks[arrival.rank]
        if arrival.entered.site in progress.stack:  # the rank is still there
            lines.update(progress.stack)
        if any(ticket < arrival.ticket for ticket in progress.given_up):
            after_timeout = True
    return Verdict(kind, tuple(blamed), phase, cause, body, None, frozenset(lines), after_timeout)


def phase_at_fault(ranks: Ranks, phases: Iterable[Phase]) -> Phase:
    """The earliest phase, and never so late that a call that did not end would count as passed."""
    phase: Phase = min(phases, key=PHASES.index, default="call")
    all_past_call = all("call" in each.ended or each.phase == "teardown" for each in ranks)
    return "call" if phase == "teardown" and not all_past_call else phase
