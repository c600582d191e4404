"""The rules for a job that is dying of an injected fault.

Its ranks are expected to fail and to exit, so `Judge` would blame them. Only what the fault cannot
explain gets a verdict here. A job that goes on after its fault stays with `Judge`.
"""

from dataclasses import replace

from rankwise.verdict import verdicts
from rankwise.verdict.events import PhaseEnded
from rankwise.verdict.evidence import Evidence
from rankwise.verdict.injected import Block, Cause, Fault, Injected, InjectionEvent, Raised, Struck
from rankwise.verdict.judge import Clear, Ruling
from rankwise.verdict.meeting import Meeting
from rankwise.verdict.progress import Progress
from rankwise.verdict.verdicts import Verdict


class Died(Clear):
    """The ruling that the job died of its injected fault, and of nothing else."""


class Aftermath:
    """Hears an attempt's injection, and shares the judge's evidence."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._ranks = evidence, evidence.ranks
        self._blocks: dict[tuple[int, int], Block] = {}  # by rank and serial
        self._struck: Struck | None = None
        self._raised: dict[int, list[Raised]] = {}
        self._gone: set[int] = set()  # the ranks whose exit is our doing
        self._mismatch: Meeting | None = None

    def feed(self, rank: int, event: InjectionEvent) -> None:
        if isinstance(event, Block):
            self._blocks[rank, event.serial] = event
        elif isinstance(event, Raised):
            self._raised.setdefault(rank, []).append(event)
        else:
            self._struck = event
            if event.fault is Fault.KILL:
                self._gone.add(rank)

    def summary(self, ruling: Ruling | None) -> Injected:
        blocks = tuple((rank, self._blocks[rank, serial]) for rank, serial in sorted(self._blocks))
        return Injected(blocks, self._struck, died=isinstance(ruling, Died))

    @property
    def dying(self) -> bool:
        if self._struck is None or self._struck.fault is Fault.DELAY:
            return False
        if self._struck.fault is Fault.KILL:
            return True
        causes = [{each.cause for each in self._raised.get(rank, ())} for rank in self._failures()]
        if any(Cause.INJECTED in each for each in causes):
            return True
        # Ranks that agree to give up, say on a flag that they reduce, need not name the error.
        return len(causes) == len(self._ranks) and all(Cause.GAVE_UP in each for each in causes)

    def dismiss(self) -> list[int]:
        """The ranks that are now to exit, as a real one would, so that calls with them fail."""
        if self._real_fault():  # they stay for their teardown, and for a debugger
            return []
        parked = [rank for rank, progress in enumerate(self._ranks) if progress.parked]
        leaving = [rank for rank in parked if rank not in self._gone]
        self._gone.update(leaving)
        return leaving

    def rule(self, impatient: bool = False) -> Ruling | None:
        """None while some rank may have more to show, unless their time is up."""
        evidence = self._evidence
        verdict = self._real_fault()
        if verdict:
            over = evidence.are_settled(range(len(self._ranks)), evidence.standstill())
        else:
            over = evidence.stalled or all(progress.exited for progress in self._ranks)
        return (verdict or Died()) if over or impatient else None

    def time_out(self, seconds: float) -> Verdict:
        return self._real_fault() or verdicts.timeout(self._ranks, seconds)

    def _real_fault(self) -> Verdict | None:
        evidence = self._evidence
        # Kept, as ranks that leave later would excuse it.
        self._mismatch = self._mismatch or self._find_mismatch()
        if self._mismatch or (evidence.checked and evidence.replicas.drifted):
            return evidence.mismatch(self._mismatch)
        if evidence.races:
            return verdicts.race(self._without_our_exits(), evidence.races)
        if self._has_crashed():
            return verdicts.crash(self._without_our_exits())
        failures = {rank: end for rank, end in self._failures().items() if self._is_own(rank, end)}
        if failures:
            return verdicts.error(self._without_our_exits(), failures, evidence.standstill())
        return None

    def _failures(self) -> dict[int, PhaseEnded]:
        ends = (progress.first_end("failed", "xfailed") for progress in self._ranks)
        return {rank: end for rank, end in enumerate(ends) if end}

    def _is_own(self, rank: int, end: PhaseEnded) -> bool:
        """Whether the fault cannot explain a rank's failure."""
        raised = self._raised.get(rank)
        if not (raised and self._struck):
            return True
        # By the ranks' clock, as the news of two ranks may be heard in either order.
        came_first = raised[0].time < self._struck.time and not end.lost_peer
        return came_first or any(each.cause is Cause.BUG for each in raised)

    def _has_crashed(self) -> bool:
        if self._evidence.process_of_all_exited:
            return not (self._struck and self._struck.fault is Fault.KILL)
        exited = {rank for rank, progress in enumerate(self._ranks) if progress.exited}
        return bool(exited - self._gone)

    def _find_mismatch(self) -> Meeting | None:
        disputed = self._evidence.ledger.disputed if self._evidence.checked else ()
        return next((meeting for meeting in disputed if not self._is_excused(meeting)), None)

    def _is_excused(self, meeting: Meeting) -> bool:
        """Ranks learn of a death at different calls, so their next ones in its group may differ."""
        if self._gone.isdisjoint(meeting.group.members):
            return False
        for rank, arrival in meeting.arrivals.items():
            failed_before = any(ticket < arrival.ticket for ticket in self._ranks[rank].given_up)
            if failed_before or arrival.entered.handling:
                return True
        return False

    def _without_our_exits(self) -> list[Progress]:
        return [
            replace(progress, exited=None) if rank in self._gone else progress
            for rank, progress in enumerate(self._ranks)
        ]
