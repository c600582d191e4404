"""The rules for a teardown that follows a failure or a skip.

The ranks may have left the test at different places. Whatever follows from that is no fault of the
teardown, so its calls are judged only if the ranks are in step.
"""

from rankwise.verdict import verdicts
from rankwise.verdict.judge import Judge
from rankwise.verdict.progress import Progress
from rankwise.verdict.stuck import Standstill
from rankwise.verdict.verdicts import Verdict


class Cleanup:
    """Make one as the ranks that hold are released. The judge is still fed their events."""

    def __init__(self, judge: Judge) -> None:
        self._evidence = evidence = judge.evidence
        evidence.release()
        self._had_races = bool(evidence.races)
        self._cleaning = [
            rank
            for rank, progress in enumerate(evidence.ranks)
            if progress.phase == "teardown" and not progress.exited
        ]
        self.on_every_rank = len(self._cleaning) == len(evidence.ranks)
        undisturbed = evidence.checked and not judge.trouble and not evidence.ledger
        self._in_step = self.on_every_rank and undisturbed and self._left_for_one_reason()

    @property
    def over(self) -> bool:
        """Whether `verdict` is final."""
        standstill = self._evidence.standstill()
        if not self._evidence.are_settled(self._cleaning, standstill):
            return False
        if self._in_step and standstill.waits:
            return self.verdict() is not None  # a deadlock, once a second probe has found it
        return True

    def verdict(self) -> Verdict | None:
        """A fault of the teardown's own."""
        evidence, ranks = self._evidence, self._evidence.ranks
        if evidence.disagree:
            return evidence.mismatch() if self._in_step else None
        if evidence.races and not self._had_races:
            return verdicts.race(ranks, evidence.races)
        if any(ranks[rank].exited for rank in self._cleaning):
            return verdicts.crash(ranks)
        failures = {}
        for rank in self._cleaning:
            end = ranks[rank].ended.get("teardown")
            if end and end.outcome == "failed" and not end.lost_peer:
                failures[rank] = end
        if failures:
            # What came before the teardown has had its own report.
            without_past = [Progress("teardown") for _ in ranks]
            return verdicts.error(without_past, failures, Standstill(frozenset(), {}, {}))
        return evidence.find_deadlock(evidence.standstill()) if self._in_step else None

    def _left_for_one_reason(self) -> bool:
        """If so, all ranks have the same to tear down."""
        reasons = set()
        for progress in self._evidence.ranks:
            end = progress.first_end("skipped", "xfailed")
            if end is None:
                return False
            reasons.add((end.phase, end.summary))
        return len(reasons) == 1
