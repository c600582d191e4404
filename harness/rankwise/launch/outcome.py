"""What came of an attempt. It is all that anyone outside the supervisor sees of the judge."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwise.verdict.events import PHASES, Phase, PhaseEnded
from rankwise.verdict.injected import Injected
from rankwise.verdict.verdicts import Verdict


class Finding(NamedTuple):
    """Why a phase did not simply pass: a verdict, or without one, a rank's skip."""

    phase: Phase
    verdict: Verdict | None
    end: PhaseEnded | None = None  # the rank's own report of it, if there is one

    @classmethod
    def of(cls, verdict: Verdict) -> "Finding":
        return cls(verdict.phase, verdict, verdict.lead)


@dataclass(frozen=True)
class Outcome:
    """An attempt's result so far. Before there is a ruling, it has no findings."""

    ends: tuple[Mapping[Phase, PhaseEnded], ...]  # the phases that each rank has ended
    of_test: Finding | None = None  # in the setup or the call
    of_teardown: Finding | None = None
    all_finished: bool = False
    reusable: bool = False  # every rank passed, and left nothing behind
    injected: Injected = field(default_factory=Injected)

    @property
    def passed(self) -> bool:
        return self.of_test is None and self.of_teardown is None and not self.injected.died

    @property
    def verdict(self) -> Verdict | None:
        """The first verdict, if any rank is at fault."""
        verdicts = (each.verdict for each in (self.of_test, self.of_teardown) if each)
        return next(filter(None, verdicts), None)

    def ends_of(self, phase: Phase) -> dict[int, PhaseEnded]:
        """How the ranks that have ended this phase did so."""
        return {rank: ends[phase] for rank, ends in enumerate(self.ends) if phase in ends}

    def with_teardown_fault(self, fault: Verdict | None) -> "Outcome":
        """Add a fault that was found while the ranks were let go, unless it is not the first."""
        if fault is None or self.of_teardown:
            return self
        return replace(self, of_teardown=Finding("teardown", fault, fault.lead))


def sort_findings(
    verdict: Verdict | None, skips: Iterable[PhaseEnded]
) -> tuple[Finding | None, Finding | None]:
    """The finding of the test, and that of its teardown. In each, a verdict outranks a skip."""
    if verdict and verdict.phase != "teardown":
        return Finding.of(verdict), None
    of_teardown = Finding.of(verdict) if verdict else None
    skip = min(skips, key=lambda end: PHASES.index(end.phase), default=None)
    if skip is None:
        return None, of_teardown
    if skip.phase == "teardown":
        return None, of_teardown or Finding("teardown", None, skip)
    return Finding(skip.phase, None, skip), of_teardown
