"""Watches one job on one crew: feeds the judge, probes the ranks, and keeps the time."""

from bdb import BdbQuit
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from rankwise.launch.advice import with_advice
from rankwise.launch.clock import Clock
from rankwise.launch.crew import Crew
from rankwise.launch.outcome import Outcome, sort_findings
from rankwise.launch.output import Output
from rankwise.launch.pace import Pace
from rankwise.launch.prompts import Prompts, Terminal
from rankwise.launch.timing import Patience, ProbeSchedule, Timer
from rankwise.launch.trace import Trace
from rankwise.rank.messages import (
    Began,
    Debug,
    Leave,
    Message,
    Printed,
    Probe,
    Prompt,
    Release,
    Remark,
    Resumed,
    Said,
    Span,
)
from rankwise.verdict import verdicts
from rankwise.verdict.aftermath import Aftermath
from rankwise.verdict.cleanup import Cleanup
from rankwise.verdict.events import Entered, Finished, Status
from rankwise.verdict.injected import Block, Raised, Struck
from rankwise.verdict.judge import Clear, Judge, Ruling
from rankwise.verdict.verdicts import Verdict

_SECONDS_TO_START = 120.0  # the test's own timeout starts when its group exists
_SECONDS_TO_TIDY = 10.0  # for a teardown, when other ranks never reached theirs
_SECONDS_TO_HANDLE = 10.0  # for the other ranks, once an injected fault has ended one
_SECONDS_TO_ANSWER = 1.0  # an urgent probe

Remarks = list[tuple[int, object]]  # each with its rank


class Audience(NamedTuple):
    """Where all goes that ranks show, and that is not judged."""

    output: Output
    trace: Trace | None = None
    terminal: Terminal = nullcontext


class Supervisor:
    """The only user of the judge, and of the clock. `Attempt` calls its methods in order."""

    def __init__(
        self, crew: Crew, timeout: float, check: bool, audience: Audience, clock: Clock
    ) -> None:
        self.remarks: Remarks = []
        self._crew, self._timeout, self._audience, self._clock = crew, timeout, audience, clock
        self._judge = Judge(crew.layout.size, check)
        self._ranks = self._judge.evidence.ranks
        self._aftermath = Aftermath(self._judge.evidence)
        self._dying = False  # of an injected fault: the aftermath rules, in place of the judge
        self._ruling: Ruling | None = None
        self._prompts = Prompts(crew, audience.terminal, clock)
        self._started = clock.monotonic()
        self._began = False
        self._limit = Timer(clock, max(timeout, _SECONDS_TO_START))
        self._patience = Patience(clock, self._judge, crew.layout)
        self._probes = ProbeSchedule(clock)
        self._answered: set[int] = set()  # the ranks whose status has come
        self._pace = Pace(clock, crew.layout)

    def await_setup(self) -> None:
        """Wait until every rank has been set up, or there is a ruling."""

        def all_set_up() -> bool:
            return not self._judge.trouble and all(each.phase != "setup" for each in self._ranks)

        self._watch(until=all_set_up)

    def await_ruling(self) -> None:
        self._watch(until=lambda: False)

    def time_out(self) -> None:
        """Rule now, because somebody else's limit has run out."""
        self._rule_with_stacks(round(self._clock.monotonic() - self._started, 1))

    def outcome(self) -> Outcome:
        ends = tuple(dict(progress.ended) for progress in self._ranks)
        injected = self._aftermath.summary(self._ruling)
        if self._ruling is None or injected.died:
            return Outcome(ends, injected=injected)
        verdict = with_advice(self._ruling) if isinstance(self._ruling, Verdict) else None
        skips = (progress.first_end("skipped", "xfailed") for progress in self._ranks)
        of_test, of_teardown = sort_findings(verdict, filter(None, skips))
        all_finished = self._judge.evidence.all_finished
        reusable = self._is_reusable() and not injected.blocks
        return Outcome(ends, of_test, of_teardown, all_finished, reusable, injected)

    def clean_up(self, briefly: bool = False) -> Verdict | None:
        """After the ruling, let the ranks that can do so tear down. Returns any fault in that."""
        evidence = self._judge.evidence
        ruled_on_teardown = isinstance(self._ruling, Verdict) and self._ruling.phase == "teardown"
        if ruled_on_teardown and not any(progress.holding for progress in self._ranks):
            return None
        cleanup = Cleanup(self._judge)
        if evidence.all_finished:
            return cleanup.verdict() if cleanup.on_every_rank else None
        self._crew.tell(Release())
        together = cleanup.on_every_rank and not (briefly or evidence.ledger.disputed)
        seconds = self._timeout if together else min(self._timeout, _SECONDS_TO_TIDY)
        self._limit = Timer(self._clock, seconds)
        self._probes.hurry()
        while not (cleanup.over or self._limit.expired):
            self._probe_and_listen()
        if together and not cleanup.over:
            self._take_stacks()
            return verdicts.timeout(self._ranks, seconds)
        self._drain()
        return cleanup.verdict()

    def rank_to_debug(self, blamed: Sequence[int]) -> int | None:
        """The first blamed rank that has a frame to show, or else one that waits for it."""
        if self._judge.evidence.process_of_all_exited:
            return None
        for rank in (*blamed, *range(len(self._ranks))):
            progress = self._ranks[rank]
            if not progress.exited and (progress.first_end("failed") or not progress.parked):
                return rank
        return None

    def debug(self, rank: int) -> bool:
        """Open a debugger in a rank, until the user leaves it. Returns whether they quit."""
        self._prompts.expect(rank)
        self._crew.tell(Debug(rank), rank)
        while self._prompts.active:
            self._listen(0.1)
        return self._prompts.quit

    def _watch(self, until: Callable[[], bool]) -> None:
        while self._ruling is None and not until():
            if self._limit.expired and not self._dying:
                self._rule_with_stacks(self._timeout if self._began else _SECONDS_TO_START)
                return
            self._probe_and_listen()
            if self._prompts.quit:
                raise BdbQuit
            if self._prompts.active:
                continue
            if self._aftermath.dying:
                self._ask_aftermath()
            else:
                self._ask_judge()

    def _ask_aftermath(self) -> None:
        if not self._dying:
            self._dying = self._began = True
            self._limit = Timer(self._clock, _SECONDS_TO_HANDLE)
        if not self._crew.layout.backend.shares_process:
            for rank in self._aftermath.dismiss():
                self._crew.tell(Leave(), rank)
        self._ruling = self._aftermath.rule(impatient=self._limit.expired)
        if self._ruling is not None:
            self._drain()

    def _ask_judge(self) -> None:
        if self._patience.note_trouble():
            self._probes.hurry()
        self._ruling = self._judge.rule(impatient=self._patience.exhausted)
        if self._ruling is not None:
            self._drain()

    def _rule_with_stacks(self, seconds: float) -> None:
        self._take_stacks()
        ruler = self._aftermath if self._aftermath.dying else self._judge
        self._ruling = ruler.time_out(seconds)
        self._drain()

    def _is_reusable(self) -> bool:
        evidence = self._judge.evidence
        if not isinstance(self._ruling, Clear) or evidence.ledger or evidence.outcomes - {"passed"}:
            return False
        last_words = {progress.finished for progress in self._ranks}
        return len(last_words) == 1 and all(each and each.reusable for each in last_words)

    def _probe_and_listen(self) -> None:
        debugging = self._prompts.active
        if not (debugging or self._wants_statuses()):
            self._probes.put_off()
        elif not self._probes.seconds_left:
            self._probes.note_probe()
            self._crew.tell(Probe(urgent=debugging))
        if not debugging:
            self._pace.rest()
        self._listen(self._probes.seconds_left)

    def _wants_statuses(self) -> bool:
        """Ranks that are all making calls are not stuck, and a probe would only slow them."""
        if self._pace.all_ranks_called and not self._judge.trouble:
            return False
        return self._judge.wants_statuses

    def _drain(self) -> None:
        """Take in what ranks printed before their latest news."""
        self._listen(0)

    def _listen(self, seconds: float) -> None:
        before = self._clock.monotonic()
        was_debugging = self._prompts.active
        news = self._crew.poll(seconds)
        self._pace.note(news)
        for rank, message in news:
            self._hear(rank, message)
        if was_debugging or self._prompts.active:
            self._serve_prompts()
            paused = self._clock.monotonic() - before
            self._limit.extend(paused)
            self._patience.extend(paused)

    def _hear(self, rank: int, message: Message) -> None:
        match message:
            case Entered():  # by far the most common, so it goes first
                self._judge.feed(rank, message)
            case Printed():
                self._audience.output.write(rank, message.stream, message.data)
            case Span():
                if self._audience.trace:
                    self._audience.trace.add(rank, message)
            case Remark():
                self.remarks.append((rank, message.payload))
            case Block() | Struck() | Raised():
                self._aftermath.feed(rank, message)
            case Said():
                self._prompts.say(rank, message.text)
            case Prompt() | Resumed():
                self._ranks[rank].status = None  # else an old wait would cost it its prompt
                self._prompts.hear(rank, message)
            case Began():
                if not self._began:
                    self._began = True
                    self._limit = Timer(self._clock, self._timeout)
            case Status():
                self._answered.add(rank)
                self._judge.feed(rank, message)
            case Finished():
                if self._ruling is None:
                    self._prompts.forget(rank)
                self._judge.feed(rank, message)
            case _:
                self._judge.feed(rank, message)

    def _serve_prompts(self) -> None:
        blocked = []
        for rank, progress in enumerate(self._ranks):
            if progress.exited:
                self._prompts.forget(rank)
            elif progress.status and (progress.status.waits or progress.status.starved):
                blocked.append(rank)
        self._prompts.serve(blocked if self._ruling is None else ())

    def _take_stacks(self) -> None:
        for _ in range(2):  # a deadlock is proved by two probes
            self._answered.clear()
            self._crew.tell(Probe(urgent=True))
            silent = self._await_statuses(_SECONDS_TO_ANSWER if self._began else 0)
            if silent:
                self._crew.force_statuses(silent)
                self._await_statuses(_SECONDS_TO_ANSWER)
                return

    def _await_statuses(self, seconds: float) -> list[int]:
        """Returns the ranks that have not answered in time."""
        limit = Timer(self._clock, seconds + 0.005 * len(self._ranks))
        while True:
            alive = (rank for rank, progress in enumerate(self._ranks) if not progress.exited)
            silent = [rank for rank in alive if rank not in self._answered]
            if not silent or limit.expired:
                return silent
            self._listen(0.02)
