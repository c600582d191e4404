"""What every kind of failure has."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from rankwise.verdict.events import PHASES, Phase, PhaseEnded
from rankwise.verdict.progress import Progress
from rankwise.verdict.text import paragraphs

Kind = Literal["error", "crash", "mismatch", "deadlock", "timeout"]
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

    @property
    def headline(self) -> str:
        return f"{self.kind}: {self.cause}"

    def __str__(self) -> str:
        return paragraphs(self.headline, self.lead.traceback if self.lead else "", self.body)


def phase_at_fault(ranks: Ranks, phases: Iterable[Phase]) -> Phase:
    """The earliest phase, and never so late that a call that did not end would count as passed."""
    phase: Phase = min(phases, key=PHASES.index, default="call")
    all_past_call = all("call" in each.ended or each.phase == "teardown" for each in ranks)
    return "call" if phase == "teardown" and not all_past_call else phase
