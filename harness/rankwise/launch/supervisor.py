"""Watches one job on one crew: feeds the judge, probes the ranks, and keeps the time."""

import time
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import nullcontext

from rankwise.launch.crew import Crew
from rankwise.launch.output import Output
from rankwise.launch.prompts import Prompts, Terminal
from rankwise.launch.trace import Trace
from rankwise.rank.messages import (
    Began,
    Debug,
    Job,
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
from rankwise.verdict.events import Entered, Finished, Status
from rankwise.verdict.judge import Clear, Judge, Ruling, Trouble
from rankwise.verdict.verdicts import Verdict

# Once a test is certain to fail, how long ranks that are still running get to show their part in
# it. The wait ends as soon as each has finished or is provably stuck.
_PATIENCE = {Trouble.MISMATCH: 0.5, Trouble.CRASH: 0.5, Trouble.DEADLOCK: 0.5, Trouble.ERROR: 3.0}
_SECONDS_TO_START = 120.0  # the test's own timeout starts when its group exists
_SECONDS_TO_TIDY = 10.0  # for a teardown, when other ranks never reached theirs
_SECONDS_TO_REFUSE = 10.0  # for a backend to reject a bad argument, on a very busy machine
_PROBE_INTERVALS = (0.02, 0.02, 0.05, 0.1)
_BUSY = 64  # messages, after which the supervisor stops waking for each


class Supervisor:
    def __init__(
        self,
        crew: Crew,
        job: Job,
        timeout: float,
        check: bool,
        output: Output,
        trace: Trace | None = None,
        terminal: Terminal = nullcontext,
    ) -> None:
        self.crew, self.output = crew, output
        self.judge = Judge(crew.layout.size, check)
        self.ruling: Ruling | None = None
        self.remarks: list[tuple[int, object]] = []
        self._timeout, self._trace = timeout, trace
        self._prompts = Prompts(crew, terminal)
        self._started = time.monotonic()
        self._deadline = self._started + max(timeout, _SECONDS_TO_START)
        self._began = self._closed = False
        self._trouble: tuple[Trouble | None, float] = (None, 0.0)
        self._probes, self._probed_at = 0, time.monotonic()
        self._answered: set[int] = set()
        self._heard = 0
        crew.begin(job._replace(trace=trace is not None))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def reusable(self) -> bool:
        """Whether every rank passed, and left nothing behind."""
        matched = isinstance(self.ruling, Clear) and not self.judge.ledger
        return matched and all(
            progress.finished
            and progress.finished.reusable
            and all(end.outcome == "passed" for end in progress.ended.values())
            for progress in self.judge.ranks
        )

    def await_setup(self) -> None:
        """Wait until every rank has been set up, or there is a ruling."""
        judge = self.judge
        self._watch(lambda: not judge.trouble and all(p.phase != "setup" for p in judge.ranks))

    def await_ruling(self) -> Ruling:
        while self.ruling is None:
            self._watch(lambda: False)
        return self.ruling

    def time_out(self, seconds: float) -> Ruling:
        """Rule now, with every rank's stack."""
        self._take_stacks()
        self.ruling = self.judge.time_out(seconds)
        self.drain()
        return self.ruling

    def debug(self, rank: int) -> bool:
        """Open a debugger in a rank, until the user leaves it. Returns whether they quit."""
        self._prompts.expect(rank)
        self.crew.tell(Debug(rank), rank)
        while self._prompts.active:
            self._listen(0.1)
        return self._prompts.quit

    def clean_up(self) -> Verdict | None:
        """After the ruling, let the ranks that can do so tear down. Returns any fault in that."""
        judge = self.judge
        held = any(progress.holding for progress in judge.ranks)
        if isinstance(self.ruling, Verdict) and self.ruling.phase == "teardown" and not held:
            return None
        if all(progress.finished for progress in judge.ranks):
            return judge.cleanup_verdict() if judge.begin_cleanup() else None
        together = judge.begin_cleanup() and not judge.ledger.disputed
        self.crew.tell(Release())
        seconds = self._timeout if together else min(self._timeout, _SECONDS_TO_TIDY)
        self._deadline, self._probes = time.monotonic() + seconds, 0
        while not judge.cleaned_up:
            if time.monotonic() > self._deadline:
                if not together:
                    break
                self._take_stacks()
                return verdicts.timeout(judge.ranks, seconds)
            self._listen(self._probe_if_due())
        self.drain()
        return judge.cleanup_verdict()

    def drain(self) -> None:
        """Take in what ranks printed before their latest news."""
        if not self._closed:
            self._listen(0)

    def close(self) -> None:
        """Call it when the crew has ended, or has gone on to another job."""
        self._closed = True
        if self._trace:
            self._trace.close()

    def _watch(self, enough: Callable[[], bool]) -> None:
        while self.ruling is None and not enough():
            if time.monotonic() > self._deadline:
                self.time_out(self._timeout if self._began else _SECONDS_TO_START)
                return
            self._listen(self._probe_if_due())
            if self._prompts.quit:
                raise BdbQuit
            if not self._prompts.active:
                self.ruling = self.judge.rule(self._out_of_patience())
        if self.ruling is not None:
            self.drain()

    def _out_of_patience(self) -> bool:
        trouble, now = self.judge.trouble, time.monotonic()
        if trouble is not self._trouble[0]:
            self._trouble, self._probes = (trouble, now), 0
        if trouble is None:
            return False
        patience, layout = _PATIENCE[trouble], self.crew.layout
        # Thread ranks take turns, and say when none can go on.
        if layout.backend.shares_process and not self.judge.all_disputants_arrived:
            patience = _PATIENCE[Trouble.ERROR] + 0.05 * layout.size
        if self.judge.doubtful:
            patience = max(patience, _SECONDS_TO_REFUSE)
        return now > self._trouble[1] + patience

    def _probe_if_due(self) -> float:
        """Returns the seconds until the next probe."""
        now = time.monotonic()
        interval = _PROBE_INTERVALS[min(self._probes, len(_PROBE_INTERVALS) - 1)]
        debugging = self._prompts.active
        if not (debugging or self.judge.wants_statuses):
            self._probed_at = now
        elif now >= self._probed_at + interval:
            self._probes, self._probed_at = self._probes + 1, now
            self.crew.tell(Probe(urgent=debugging))
        return max(0.0, self._probed_at + interval - now)

    def _listen(self, seconds: float) -> None:
        before = time.monotonic()
        debugging = self._prompts.active
        news = self.crew.poll(seconds)
        self._heard += len(news)
        for rank, message in news:
            if type(message) is Entered:
                self.judge.feed(rank, message)
                continue
            match message:
                case Printed(stream, data):
                    self.output.write(rank, stream, data)
                case Span():
                    if self._trace:
                        self._trace.add(rank, message)
                case Remark(payload):
                    self.remarks.append((rank, payload))
                case Said(text):
                    self._prompts.say(rank, text)
                case Prompt() | Resumed():
                    # Else an old wait would cost the rank its prompt.
                    self.judge.ranks[rank].status = None
                    self._prompts.hear(rank, message)
                case Began():
                    if not self._began:
                        self._began, self._deadline = True, time.monotonic() + self._timeout
                case _:
                    if isinstance(message, Status):
                        self._answered.add(rank)
                    elif isinstance(message, Finished) and self.ruling is None:
                        self._prompts.forget(rank)
                    self.judge.feed(rank, message)
        if debugging or self._prompts.active:
            self._serve_prompts(before)
        elif seconds and self._heard > _BUSY and 0 < len(news) < 200:
            # Waking for each message would take a core from the ranks. Their sockets hold the rest.
            time.sleep(0.005)

    def _serve_prompts(self, since: float) -> None:
        ranks = self.judge.ranks
        for rank, progress in enumerate(ranks):
            if progress.exited:
                self._prompts.forget(rank)
        statuses = ((rank, progress.status) for rank, progress in enumerate(ranks))
        blocked = [rank for rank, status in statuses if status and (status.waits or status.starved)]
        self._prompts.serve(blocked if self.ruling is None else ())
        paused = time.monotonic() - since
        self._deadline += paused
        self._trouble = self._trouble[0], self._trouble[1] + paused

    def _take_stacks(self) -> None:
        ranks = self.judge.ranks

        def silent_after(seconds: float) -> list[int]:
            deadline = time.monotonic() + seconds + 0.005 * len(ranks)
            while True:
                silent = [
                    r for r, p in enumerate(ranks) if r not in self._answered and not p.exited
                ]
                if not silent or time.monotonic() > deadline:
                    return silent
                self._listen(0.02)

        for _ in range(2):  # a deadlock is proved by two probes
            self._answered.clear()
            self.crew.tell(Probe(urgent=True))
            if silent := silent_after(1.0 if self._began else 0):
                self.crew.force_statuses(silent)
                silent_after(1.0)
                return
