"""Follows one test's events, and says when its outcome is certain.

The judge has no clock. It names the trouble it has seen, and whoever feeds it decides how long
the other ranks may take to react before asking it to rule without them.
"""

from enum import Enum

from rankwise.verdict import verdicts
from rankwise.verdict.events import (
    Entered,
    Event,
    Exited,
    Fenced,
    Finished,
    PhaseEnded,
    Received,
    Stalled,
    Status,
    Unobservable,
    Withdrawn,
)
from rankwise.verdict.ledger import Ledger, Meeting, Need
from rankwise.verdict.progress import Progress, lost_peer
from rankwise.verdict.streams import Streams
from rankwise.verdict.stuck import Standstill, find_standstill, is_lost
from rankwise.verdict.verdicts import Verdict


class Trouble(Enum):
    """A fault that is certain to fail the test, in order of precedence."""

    MISMATCH = "mismatch"
    CRASH = "crash"
    ERROR = "error"
    DEADLOCK = "deadlock"


class Clear:
    """The ruling that no rank is at fault: all passed, or some skipped."""


Ruling = Verdict | Clear


class Judge:
    def __init__(self, size: int, check: bool = True) -> None:
        self.ranks = [Progress() for _ in range(size)]
        self.ledger = Ledger(size)
        self._streams = Streams(self.ledger)
        self._check = check
        self._stalled = False
        self._outcomes: set[str] = set()
        self._crashed = False
        self._deadlocked = False
        self._lost: dict[Meeting, Need] = {}  # the calls that wait for a rank that has finished
        self._cleaning: list[int] | None = None
        self._in_step = False  # as the clean-up began

    def feed(self, rank: int, event: Event) -> None:
        progress = self.ranks[rank]
        if isinstance(event, Entered):
            progress.status, progress.last_site = None, event.site
            meeting = progress.unconfirmed = self.ledger.enter(rank, progress.phase, event)
            if event.stream is not None:
                self._streams.issue(rank, event.stream, meeting)
            return
        match event:
            case Status():
                progress.status_repeated, progress.status = progress.status == event, event
                progress.stack = event.stack
                if event.waits or not event.launching:
                    progress.unconfirmed = None
                return
            case Stalled(released):
                self._stalled |= released == (self._cleaning is not None)
                return
            case Fenced(ticket, stream):
                self._streams.fence(rank, stream, ticket)
            case Withdrawn(ticket):
                self.ledger.withdraw(rank, ticket)
            case Received(ticket, source):
                self.ledger.receive(rank, ticket, source)
            case Unobservable():
                self._check = False
            case PhaseEnded(phase, outcome):
                progress.ended[phase] = event
                self._outcomes.add(outcome)
                if outcome == "passed" and phase != "teardown":
                    progress.phase = "call" if phase == "setup" else "teardown"
                progress.holding = outcome != "passed" and phase != "teardown"
            case Finished():
                progress.finished = event
            case Exited():
                # A rank that dies after its last word still takes its peers' connections down.
                progress.exited, self._crashed = event, True
                self._stalled |= event.everyone
        progress.status = progress.unconfirmed = None

    @property
    def trouble(self) -> Trouble | None:
        if self._check and self.ledger.disputed:
            return Trouble.MISMATCH
        if self._crashed:
            return Trouble.CRASH
        if "failed" in self._outcomes:
            return Trouble.ERROR
        return Trouble.DEADLOCK if self._deadlocked else None

    @property
    def doubtful(self) -> bool:
        """Whether the trouble rests on a call that may yet be withdrawn."""
        evidence = {*self.ledger.disputed, *self._lost}
        return any(progress.unconfirmed in evidence for progress in self.ranks)

    @property
    def all_disputants_arrived(self) -> bool:
        """Whether the first mismatch has the call of every rank that could have a part in it."""
        meeting = next(iter(self.ledger.disputed), None) if self._check else None
        return bool(
            meeting and meeting.position and len(meeting.calls) == len(meeting.group.members)
        )

    @property
    def wants_statuses(self) -> bool:
        """Whether knowing who waits for what could lead to a ruling."""
        troubled = self._crashed or self._streams.ring or self._outcomes - {"passed"}
        return bool(self.ledger or troubled)

    def standstill(self) -> Standstill:
        return find_standstill(self.ranks, self.ledger)

    def rule(self, impatient: bool = False) -> Ruling | None:
        """The outcome, or None while it may still change. An impatient judge rules on trouble."""
        if not (self.wants_statuses or self._stalled):
            self._deadlocked = False
            return Clear() if all(progress.finished for progress in self.ranks) else None
        standstill = self.standstill()
        settled = self._settled(range(len(self.ranks)), standstill)
        match self.trouble:
            case None | Trouble.DEADLOCK:
                return self._rule_on_waits(standstill, settled, impatient)
            case _ if not (settled or impatient):
                return None
            case Trouble.MISMATCH:
                return self._mismatch()
            case Trouble.CRASH:
                return verdicts.crash(self.ranks)
            case Trouble.ERROR:
                failures = self._failures("failed")
                # Word of a peer's death can outrun the news of the death itself.
                if not impatient and all(lost_peer(end) for end in failures.values()):
                    return None
                return verdicts.error(self.ranks, failures, standstill)

    def time_out(self, seconds: float) -> Ruling:
        return self.rule(impatient=True) or verdicts.timeout(self.ranks, seconds)

    def begin_cleanup(self) -> bool:
        """Note that held ranks go on to tear down. Returns whether every rank gets that far."""
        self._stalled = any(p.exited and p.exited.everyone for p in self.ranks)
        self._cleaning = []
        for rank, progress in enumerate(self.ranks):
            progress.status = None
            if progress.holding:
                progress.holding, progress.phase = False, "teardown"
            if progress.phase == "teardown" and not progress.exited:
                self._cleaning.append(rank)
        together = len(self._cleaning) == len(self.ranks)
        self._in_step = together and self._are_in_step()
        return together

    @property
    def cleaned_up(self) -> bool:
        standstill = self.standstill()
        if not self._settled(self._cleaning or [], standstill):
            return False
        return not (self._in_step and standstill.waits) or self.cleanup_verdict() is not None

    def cleanup_verdict(self) -> Verdict | None:
        """A fault of the teardown's own. Whatever follows from ranks being out of step is none."""
        if self.ledger.disputed:
            return self._mismatch() if self._in_step else None
        cleaning = self._cleaning or []
        if any(self.ranks[rank].exited for rank in cleaning):
            return verdicts.crash(self.ranks)
        ends = {rank: self.ranks[rank].ended.get("teardown") for rank in cleaning}
        failures = {
            rank: end
            for rank, end in ends.items()
            if end and end.outcome == "failed" and not lost_peer(end)
        }
        if not failures:
            return self._find_deadlock(self.standstill()) if self._in_step else None
        only_teardown = [Progress("teardown") for _ in self.ranks]
        return verdicts.error(only_teardown, failures, Standstill(frozenset(), {}, {}))

    def _mismatch(self) -> Verdict:
        meeting = next(iter(self.ledger.disputed))
        return verdicts.mismatch(self.ranks, meeting, self.ledger.last_agreed.get(meeting.group))

    def _are_in_step(self) -> bool:
        """Whether all ranks left the test for one reason, and so have the same to tear down."""
        ends = (progress.failure("skipped", "xfailed") for progress in self.ranks)
        reasons = {end and (end.phase, end.summary) for end in ends}
        alike = len(reasons) == 1 and None not in reasons
        return alike and self._check and not self.trouble and not self.ledger

    def _settled(self, ranks: range | list[int], standstill: Standstill) -> bool:
        def is_settled(rank: int) -> bool:
            if self.ranks[rank].parked or rank in standstill.still:
                return True
            pending = self.ledger.pending(rank).values()
            needs = (self.ledger.need(m) for m in self._streams.held_by(rank) if m in pending)
            return any(need and is_lost(need, standstill.still) for need in needs)

        return self._stalled or all(map(is_settled, ranks))

    def _failures(self, outcome: str) -> dict[int, PhaseEnded]:
        ends = ((rank, progress.failure(outcome)) for rank, progress in enumerate(self.ranks))
        return {rank: end for rank, end in ends if end}

    def _rule_on_waits(
        self, standstill: Standstill, settled: bool, impatient: bool
    ) -> Ruling | None:
        ranks = self.ranks
        if any(progress.holding for progress in ranks):
            # The others' waiting follows from the skip, but one of them may still fail.
            if not settled:
                return None
            if self._check:
                their_own = find_standstill(ranks, self.ledger, held=False)
                if (verdict := self._find_deadlock(their_own)) or their_own.waits:
                    return verdict  # None until a second probe has found the same waits
            expected = self._failures("xfailed")
            return verdicts.error(ranks, expected, standstill) if expected else Clear()
        verdict = self._find_deadlock(standstill) if self._check else None
        self._deadlocked = verdict is not None
        if verdict:
            # The rest get a moment to arrive, so that the same ranks are blamed on every run.
            return verdict if settled or impatient else None
        if all(progress.finished for progress in ranks):
            # With calls unmatched, only the statuses show that no thread is left to match them.
            undecided = self._check and self.ledger and len(standstill.still) < len(ranks)
            return None if undecided else Clear()
        if self._stalled:
            return verdicts.stall(ranks, "deadlock" if self._check else "timeout")
        return None

    def _find_deadlock(self, standstill: Standstill) -> Verdict | None:
        gone = {r for r in standstill.still if self.ranks[r].finished and r not in standstill.waits}
        if self._streams.ring:
            return verdicts.ring(self.ranks, self._streams.ring)
        leftovers = self.ledger.leftovers() if gone else {}
        self._lost = {meeting: need for meeting, need in leftovers.items() if is_lost(need, gone)}
        if self._lost:
            return verdicts.abandoned(self.ranks, self._lost, gone)
        # A backend may let a rank out of a collective early, as gloo does with an empty tensor, so
        # a wait counts only when two probes in a row have found it.
        if standstill.waits and (
            self._stalled or all(self.ranks[rank].status_repeated for rank in standstill.waits)
        ):
            return verdicts.cycle(self.ranks, standstill)
        return None
