"""How long a supervisor waits, and for what. No verdict but `timeout` rests on these."""

from rankwise.launch.clock import Clock
from rankwise.rank.messages import Layout
from rankwise.verdict.judge import Judge, Trouble

# Once a test is certain not to pass, how long ranks that are still running get to show their part
# in it. The wait ends as soon as each has finished or is provably stuck.
_PATIENCE = {
    Trouble.MISMATCH: 0.5,
    Trouble.CRASH: 0.5,
    Trouble.DEADLOCK: 0.5,
    Trouble.RACE: 3.0,
    Trouble.ERROR: 3.0,
    Trouble.SKIP: 3.0,
}
_SECONDS_FOR_A_TURN = 0.05  # for each thread rank, as they react one after another
_SECONDS_TO_REFUSE = 10.0  # for a backend to reject a bad argument, on a very busy machine
_PROBE_INTERVALS = (0.02, 0.02, 0.05, 0.1)  # the last one repeats


class Timer:
    """A number of seconds that runs out."""

    def __init__(self, clock: Clock, seconds: float) -> None:
        self._clock = clock
        self._end = clock.monotonic() + seconds

    @property
    def expired(self) -> bool:
        return self._clock.monotonic() > self._end

    def extend(self, seconds: float) -> None:
        self._end += seconds


class Patience:
    """Says when to rule on a trouble without the ranks that are still running."""

    def __init__(self, clock: Clock, judge: Judge, layout: Layout) -> None:
        self._clock, self._judge, self._layout = clock, judge, layout
        self._trouble: Trouble | None = None
        self._since = 0.0

    def note_trouble(self) -> bool:
        """Start again if the judge's trouble has changed. Returns whether it has."""
        trouble = self._judge.trouble
        if trouble is self._trouble:
            return False
        self._trouble, self._since = trouble, self._clock.monotonic()
        return True

    @property
    def exhausted(self) -> bool:
        if self._trouble is None:
            return False
        seconds = _PATIENCE[self._trouble]
        # Thread ranks take turns, and say by themselves when none can go on.
        if self._layout.backend.shares_process and not self._judge.all_disputants_arrived:
            seconds = _PATIENCE[Trouble.ERROR] + _SECONDS_FOR_A_TURN * self._layout.size
        if self._judge.doubtful:
            seconds = max(seconds, _SECONDS_TO_REFUSE)
        return self._clock.monotonic() > self._since + seconds

    def extend(self, seconds: float) -> None:
        self._since += seconds


class ProbeSchedule:
    """Probes come quickly at first, and then ten times a second."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._count = 0
        self._latest = clock.monotonic()

    @property
    def seconds_left(self) -> float:
        interval = _PROBE_INTERVALS[min(self._count, len(_PROBE_INTERVALS) - 1)]
        return max(0.0, self._latest + interval - self._clock.monotonic())

    def note_probe(self) -> None:
        self._count += 1
        self.put_off()

    def put_off(self) -> None:
        self._latest = self._clock.monotonic()

    def hurry(self) -> None:
        self._count = 0
