"""What the events of one attempt have shown so far, and what that proves."""

from collections.abc import Iterable

from rankwise.verdict import verdicts
from rankwise.verdict.abandoned import find_abandoned
from rankwise.verdict.drift import Replicas
from rankwise.verdict.events import (
    Entered,
    Event,
    Exited,
    Fenced,
    Finished,
    GaveUp,
    Phase,
    PhaseEnded,
    Raced,
    Received,
    Scrutiny,
    Stalled,
    Status,
    Stepped,
    Unobservable,
    Withdrawn,
)
from rankwise.verdict.excuses import all_wait_for_held
from rankwise.verdict.ledger import Ledger
from rankwise.verdict.meeting import Arrival, Meeting, Need
from rankwise.verdict.paths import is_only_crossed
from rankwise.verdict.progress import Progress
from rankwise.verdict.streams import Streams
from rankwise.verdict.stuck import Standstill, find_standstill
from rankwise.verdict.verdicts import Verdict


class Evidence:
    """Each rank's progress and the unmatched calls. `Judge` and `Cleanup` rule on it."""

    def __init__(self, size: int, checked: bool) -> None:
        self.ranks = [Progress() for _ in range(size)]
        self.ledger = Ledger(size)
        self.streams = Streams(self.ledger)
        self.replicas = Replicas()
        self.checked = checked  # whether calls can give a mismatch or a deadlock
        self.outcomes: set[str] = set()  # of every phase that any rank has ended
        self.crashed = False
        self.races: dict[int, tuple[Phase, Raced]] = {}  # each rank's first
        self._minds_races = checked  # even once its calls can no longer be followed
        self.stalled = False  # no thread rank can run
        self._cut_short: list[int] = []  # a rank for each phase that did not pass
        self._released = False
        self._abandoned: dict[Meeting, Need] = {}  # calls that wait for a rank that has finished

    def feed(self, rank: int, event: Event) -> None:
        progress = self.ranks[rank]
        if isinstance(event, Entered):
            self._note_call(rank, event)
        elif isinstance(event, Status):
            progress.note_status(event)
        elif isinstance(event, Stalled):
            # A stall from before the release may be heard after it, and is over by then.
            if event.released == self._released:
                self.stalled = True
        else:
            self._note_step(rank, event)
            progress.status = None
            progress.unconfirmed = None

    def release(self) -> None:
        """Note that the ranks that hold are let go, to run their teardown."""
        self._released = True
        self.stalled = self.process_of_all_exited
        for progress in self.ranks:
            progress.status = None
            if progress.holding:
                progress.holding = False
                progress.phase = "teardown"

    @property
    def process_of_all_exited(self) -> bool:
        """Whether the ranks are threads, and their process has gone."""
        return any(progress.exited and progress.exited.everyone for progress in self.ranks)

    @property
    def disagree(self) -> bool:
        """Whether there are grounds for a mismatch."""
        return bool(self.ledger.disputed or self.replicas.drifted)

    @property
    def all_finished(self) -> bool:
        return all(progress.finished for progress in self.ranks)

    @property
    def doubtful(self) -> bool:
        """Whether a mismatch or a deadlock rests on a call that the backend may yet refuse."""
        grounds = {*self.ledger.disputed, *self._abandoned}
        return any(progress.unconfirmed in grounds for progress in self.ranks)

    def standstill(self) -> Standstill:
        return find_standstill(self.ranks, self.ledger)

    def are_settled(self, ranks: Iterable[int], standstill: Standstill) -> bool:
        """Whether none of these ranks has anything more to show."""
        return self.stalled or all(self._is_settled(rank, standstill) for rank in ranks)

    def all_wait_for_held(self, surely: bool) -> bool:
        troubled = bool(self.outcomes - {"passed"})  # which is quicker to ask than every rank
        return troubled and all_wait_for_held(self.ranks, self.ledger, surely)

    @property
    def waits_unchecked(self) -> bool:
        """Whether some rank waits for a call that is not to be judged."""
        for rank, progress in enumerate(self.ranks):
            pending = self.ledger.pending(rank)
            waits = progress.status.waits if progress.status else ()
            meetings = (pending[ticket] for each in waits for ticket in each if ticket in pending)
            if any(not meeting.arrivals[rank].checked for meeting in meetings):
                return True
        return False

    def timed_out(self) -> dict[int, tuple[Arrival, Need]]:
        """Each rank's first unmatched call that it gave up on, or that had a time limit."""
        found = {}
        for rank, progress in enumerate(self.ranks):
            for ticket, meeting in self.ledger.pending(rank).items():
                arrival, need = meeting.arrivals[rank], self.ledger.need(meeting)
                timed = arrival.entered.scrutiny is Scrutiny.TIMED
                if need and need.ranks and (timed or ticket in progress.given_up):
                    found[rank] = arrival, need
                    break
        return found

    def first_ends(self, outcome: str) -> dict[int, PhaseEnded]:
        """Each rank's first phase that ended in this way, in the order that they were heard."""
        ends = {rank: self.ranks[rank].first_end(outcome) for rank in self._cut_short}
        return {rank: end for rank, end in ends.items() if end}

    def mismatch(self, meeting: Meeting | None = None) -> Verdict:
        """The verdict on the first thing that ranks disagree on, or on this. There must be one."""
        if self.replicas.drifted:
            return verdicts.drift(self.ranks, self.replicas.drifted)
        meeting = meeting or next(iter(self.ledger.disputed))
        if is_only_crossed(meeting):
            return verdicts.crossed(self.ranks, meeting)
        verdict = verdicts.mismatch(self.ranks, meeting, self.ledger.last_agreed.get(meeting.group))
        return verdicts.with_parting(verdict, self.ledger.partings.first(before=meeting))

    def find_deadlock(self, standstill: Standstill) -> Verdict | None:
        verdict = self._prove_deadlock(standstill)
        return verdict and verdicts.with_parting(verdict, self.ledger.partings.first())

    def _prove_deadlock(self, standstill: Standstill) -> Verdict | None:
        if self.streams.ring:
            return verdicts.ring(self.ranks, self.streams.ring)
        idle = standstill.still - standstill.waits.keys()
        gone = {rank for rank in idle if self.ranks[rank].finished}
        self._abandoned = find_abandoned(self.ranks, self.ledger, gone)
        if self._abandoned:
            return verdicts.abandoned(self.ranks, self._abandoned, gone)
        # A backend may let a rank out of a collective early, as gloo does with an empty tensor, so
        # a wait counts only when two probes in a row have found it.
        seen_twice = all(self.ranks[rank].status_repeated for rank in standstill.waits)
        if standstill.waits and (self.stalled or seen_twice):
            return verdicts.cycle(self.ranks, standstill)
        return None

    def _note_call(self, rank: int, entered: Entered) -> None:
        progress = self.ranks[rank]
        meeting = self.ledger.enter(rank, progress.phase, entered)
        progress.status = None
        progress.last_site = entered.site
        progress.unconfirmed = meeting
        if entered.stream is not None and entered.scrutiny is Scrutiny.FULL:
            self.streams.issue(rank, entered, meeting)

    def _note_race(self, rank: int, raced: Raced) -> None:
        first = self.races.get(rank)
        # One access may race with several, and the last of those is the one to wait for.
        if self._minds_races and (first is None or first[1].race.now == raced.race.now):
            self.races[rank] = self.ranks[rank].phase, raced

    def _note_step(self, rank: int, event: Event) -> None:
        progress = self.ranks[rank]
        match event:
            case Fenced():
                self.streams.fence(rank, event.stream, event.ticket)
            case Stepped():
                # What follows a disputed call is its effect, and no fault of its own.
                if not self.ledger.disputed:
                    position = self.ledger.position(rank, event.group)
                    self.replicas.note(rank, progress.phase, position, event)
            case Raced():
                self._note_race(rank, event)
            case Withdrawn():
                self.ledger.withdraw(rank, event.ticket)
            case GaveUp():
                progress.given_up.add(event.ticket)
            case Received():
                self.ledger.receive(rank, event.ticket, event.source)
            case Unobservable():
                self.checked = False
            case PhaseEnded():
                progress.note_end(event)
                self.outcomes.add(event.outcome)
                if event.outcome != "passed":
                    self._cut_short.append(rank)
            case Finished():
                progress.finished = event
            case Exited():
                # A rank that dies after its last word still takes its peers' connections down.
                progress.exited = event
                self.crashed = True
                if event.everyone:
                    self.stalled = True

    def _is_settled(self, rank: int, standstill: Standstill) -> bool:
        if self.ranks[rank].parked or rank in standstill.still:
            return True
        # Its thread runs on, but one of its streams will never move again.
        pending = self.ledger.pending(rank).values()
        for meeting in self.streams.held_by(rank):
            need = self.ledger.need(meeting) if meeting in pending else None
            if need and need.depends_on(standstill.still):
                return True
        return False
