"""Says when the outcome of an attempt is certain, and what it is.

The judge has no clock. It names the trouble it has seen, and whoever feeds it decides how long
the other ranks may take to react before asking it to rule without them.
"""

from enum import Enum

from rankwise.verdict import verdicts
from rankwise.verdict.abandoned import is_any_counted_on
from rankwise.verdict.events import Event
from rankwise.verdict.evidence import Evidence
from rankwise.verdict.stuck import Standstill, find_standstill
from rankwise.verdict.verdicts import Verdict


class Trouble(Enum):
    """What is certain to keep the test from passing, in order of precedence."""

    MISMATCH = "mismatch"
    RACE = "race"
    CRASH = "crash"
    ERROR = "error"
    DEADLOCK = "deadlock"
    SKIP = "skip"  # and the others seem to wait for that rank


class Clear:
    """The ruling that no rank is at fault: all passed, or some skipped."""


Ruling = Verdict | Clear


class Judge:
    """The rules for a test. Those for its teardown, after a ruling, are in `Cleanup`."""

    def __init__(self, size: int, check: bool = True) -> None:
        self.evidence = Evidence(size, check)
        self._deadlocked = False

    def feed(self, rank: int, event: Event) -> None:
        self.evidence.feed(rank, event)

    @property
    def trouble(self) -> Trouble | None:
        evidence = self.evidence
        if evidence.checked and evidence.disagree:
            return Trouble.MISMATCH
        if evidence.races:
            return Trouble.RACE
        if evidence.crashed:
            return Trouble.CRASH
        if "failed" in evidence.outcomes:
            return Trouble.ERROR
        if self._deadlocked:
            return Trouble.DEADLOCK
        return Trouble.SKIP if evidence.all_wait_for_held(surely=False) else None

    @property
    def doubtful(self) -> bool:
        """Whether the trouble rests on a call that may yet be withdrawn."""
        return self.evidence.doubtful

    @property
    def all_disputants_arrived(self) -> bool:
        """Whether the first mismatch has the call of every rank that could have a part in it."""
        if self.trouble is not Trouble.MISMATCH:
            return False
        if self.evidence.replicas.drifted:
            return True
        meeting = next(iter(self.evidence.ledger.disputed))
        return meeting.is_collective and meeting.complete

    @property
    def wants_statuses(self) -> bool:
        """Whether knowing who waits for what could lead to a ruling."""
        evidence = self.evidence
        troubled = evidence.crashed or evidence.streams.ring or evidence.outcomes - {"passed"}
        return bool(evidence.ledger or evidence.disagree or evidence.races or troubled)

    def rule(self, impatient: bool = False) -> Ruling | None:
        """The outcome, or None while it may still change. An impatient judge rules on trouble."""
        evidence = self.evidence
        if not (self.wants_statuses or evidence.stalled):
            self._deadlocked = False
            return Clear() if evidence.all_finished else None
        standstill = evidence.standstill()
        settled = evidence.are_settled(range(len(evidence.ranks)), standstill)
        trouble = self.trouble
        if trouble in (None, Trouble.DEADLOCK, Trouble.SKIP):
            if any(progress.holding for progress in evidence.ranks):
                excused = impatient or evidence.all_wait_for_held(surely=True)
                over = settled or (excused and trouble is Trouble.SKIP)
                return self._rule_on_skip(standstill) if over else None
            return self._rule_on_waits(standstill, settled or impatient)
        if not (settled or impatient):
            return None
        if trouble is Trouble.MISMATCH:
            return evidence.mismatch()
        if trouble is Trouble.RACE:
            return verdicts.race(evidence.ranks, evidence.races)
        if trouble is Trouble.CRASH:
            return verdicts.crash(evidence.ranks)
        return self._rule_on_error(standstill, impatient)

    def time_out(self, seconds: float) -> Ruling:
        return self.rule(impatient=True) or verdicts.timeout(self.evidence.ranks, seconds)

    def _rule_on_error(self, standstill: Standstill, impatient: bool) -> Verdict | None:
        failures = self.evidence.first_ends("failed")
        # Word of a peer's death can outrun the news of the death itself.
        if not impatient and all(end.lost_peer for end in failures.values()):
            return None
        return verdicts.error(self.evidence.ranks, failures, standstill, self.evidence.timed_out())

    def _rule_on_skip(self, standstill: Standstill) -> Ruling | None:
        """Some rank skipped, or failed as expected. Waiting for it is no fault of the others."""
        evidence = self.evidence
        if evidence.checked:
            their_own = find_standstill(evidence.ranks, evidence.ledger, count_held=False)
            deadlock = evidence.find_deadlock(their_own)
            if deadlock or their_own.waits:
                return deadlock  # None until a second probe has found the same waits
        expected = evidence.first_ends("xfailed")
        return verdicts.error(evidence.ranks, expected, standstill) if expected else Clear()

    def _rule_on_waits(self, standstill: Standstill, now: bool) -> Ruling | None:
        evidence = self.evidence
        deadlock = evidence.find_deadlock(standstill) if evidence.checked else None
        self._deadlocked = deadlock is not None
        if deadlock:
            # The rest get a moment to arrive, so that the same ranks are blamed on every run.
            return deadlock if now else None
        if evidence.all_finished:
            # With calls unmatched, only the statuses show that no thread is left to match them.
            all_still = len(standstill.still) == len(evidence.ranks)
            counted_on = evidence.checked and is_any_counted_on(evidence.ranks, evidence.ledger)
            return None if counted_on and not all_still else Clear()
        if evidence.stalled:
            proved = evidence.checked and not evidence.waits_unchecked
            return verdicts.stall(evidence.ranks, "deadlock" if proved else "timeout")
        return None
