"""A crew that says what it is scripted to, on a clock that only waiting moves."""

from rankwise.backends import GLOO
from rankwise.launch.attempt import Attempt
from rankwise.launch.output import Captured
from rankwise.launch.supervisor import Audience
from rankwise.rank.messages import Began, Job, Layout, Probe, Release
from rankwise.verdict.events import (
    PHASES,
    Entered,
    Finished,
    PhaseEnded,
    SourceLine,
    Status,
)
from rankwise.verdict.signature import Group, Signature

SITE = SourceLine("train.py", 41, "step", "dist.barrier()")
SET_UP = [Began(), PhaseEnded("setup", "passed")]
TORN_DOWN = [PhaseEnded("teardown", "passed"), Finished(reusable=True)]
PASSES = [Began(), *(PhaseEnded(phase, "passed") for phase in PHASES), Finished(reusable=True)]


class Hold:
    """In a script: wait to be released."""


class WaitFor:
    """In a script: block for ever in the call with this ticket."""

    def __init__(self, ticket):
        self.ticket = ticket


class Deaf:
    """In a script: spin for ever where no probe is answered."""


def calls(op="barrier", size=2, **fields):
    return Entered(Group("0", range(size), default=True), Signature(op, **fields), SITE)


def fails(phase="call", outcome="failed", summary="KeyError", then=TORN_DOWN):
    return [PhaseEnded(phase, outcome, summary, f"Traceback\n{summary}"), Hold(), *then]


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class ScriptedCrew:
    """Each job gives every rank a script: its messages, and as numbers, seconds of work."""

    def __init__(self, *jobs, backend=GLOO):
        self.layout = Layout(len(jobs[0]), backend, "cpu")
        self.clock = FakeClock()
        self.intact = True
        self.ended = False
        self.tasks, self.commands = [], []
        self._jobs = list(jobs)

    def attempt(self, timeout=300, check=True, trace=None):
        audience = Audience(Captured(), trace)
        return Attempt(self, Job(None, 0), timeout, check, audience, self.clock)

    def begin(self, job):
        assert not self.ended
        self.tasks.append(job.task)
        self._scripts = [list(script) for script in self._jobs.pop(0)]
        self._busy_until = [self.clock.now] * self.layout.size
        self._news = []

    def tell(self, command, rank=None):
        self.commands.append(command)
        for number, script in enumerate(self._scripts):
            step = script[0] if script else None
            if isinstance(command, Release) and isinstance(step, Hold):
                script.pop(0)
            elif isinstance(command, Probe) and not isinstance(step, Deaf):
                waits = ((step.ticket,),) if isinstance(step, WaitFor) else ()
                busy = self._busy_until[number] > self.clock.now
                self._news.append((number, Status(waits, busy, (SITE,))))

    def poll(self, seconds):
        assert not self.ended
        for number, script in enumerate(self._scripts):
            while script and self._busy_until[number] <= self.clock.now:
                if isinstance(script[0], Hold | WaitFor | Deaf):
                    break
                step = script.pop(0)
                if isinstance(step, int | float):
                    self._busy_until[number] = self.clock.now + step
                else:
                    self._news.append((number, step))
        news, self._news = self._news, []
        if not news:
            self.clock.sleep(max(seconds, 1e-6))
        return news

    def force_statuses(self, ranks):
        forced = SourceLine("train.py", 7, "spin", "kernel()")
        self._news += [(rank, Status((), True, (forced,))) for rank in ranks]

    def end(self):
        self.ended = True
