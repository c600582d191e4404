"""Runs one rank at a time, in an order that depends on a seed and on nothing else."""

import contextvars
import heapq
import itertools
import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

# The driver is the thread that calls `run`. This stands for it wherever a rank is expected.
DRIVER = -1

# Virtual seconds in which every rank takes one step. Steps must move the clock, or busy ranks
# would starve a sleeping one; they move it more slowly than on gloo, so no timeout fires early.
_ROUND = 20e-6

# The chance that a rank keeps its turn when it could give it up. Each seed draws one: some races
# need ranks in lockstep, and others need one rank to get far ahead.
_PERSISTENCES = (0.0, 0.9)


class RankState(Protocol):
    """Process-wide state that each rank has its own copy of."""

    def leave(self, rank: int) -> None:
        """Save the state: this rank stops running."""

    def enter(self, rank: int) -> None:
        """Restore the state: this rank starts running."""


class _ThisThread(threading.local):
    """The rank that the calling thread runs, if it runs one."""

    rank: int | None = None


class _Alarm(NamedTuple):
    """The time at which a blocked rank's wait runs out."""

    deadline: float
    token: int  # tells the rank's current wait from those that are over
    rank: int


def _closed_gate() -> threading.Lock:
    gate = threading.Lock()
    gate.acquire()
    return gate


class Scheduler:
    """Passes one turn between the driver and a thread for each rank.

    Only the holder of the turn touches the scheduler, or anything that ranks share, so there are
    no locks but the gates at which the other threads wait. `state` is told of the driver too.
    While `keeps_turn()` is true, the running rank hands over only if it has to wait.
    """

    def __init__(
        self, size: int, state: RankState, keeps_turn: Callable[[], bool] = lambda: False
    ) -> None:
        self.running: int | None = None
        self.now = 0.0  # virtual seconds
        self.random = random.Random(0)
        self.threads: list[threading.Thread] = []
        self._size = size
        self._state = state
        self._keeps_turn = keeps_turn
        self._this_thread = _ThisThread()
        self._gates = {rank: _closed_gate() for rank in (DRIVER, *range(size))}
        self._body: Callable[[int], None] = lambda rank: None
        self._unfinished = 0
        self._persistence = 0.0
        self._failure: BaseException | None = None
        self._ready: list[int] = []
        self._paused: list[int] = []
        self._blocked: dict[int, int] = {}  # the token of each blocked rank's wait
        self._tokens = itertools.count()
        self._alarms: list[_Alarm] = []  # a heap
        self._errands: defaultdict[int, deque[Callable[[], None]]] = defaultdict(deque)

    def start(self, body: Callable[[int], None], seed: int) -> None:
        """Give every rank `body(rank)` to run at the next `run`."""
        if self._unfinished:
            raise RuntimeError(
                f"Cannot start new work while {self._unfinished} of {self._size} ranks are "
                "blocked or paused. Use a fresh process."
            )
        self._body = body
        self._unfinished = self._size
        # Seeding with an integer would drop its sign.
        self.random.seed(str(seed))
        self._persistence = self.random.choice(_PERSISTENCES)
        self._ready = list(range(self._size))
        self._alarms.clear()
        self.now = 0.0
        for rank in range(len(self.threads), self._size):
            # A forked rank would inherit the context, where numpy and torch keep settings.
            run = contextvars.copy_context().run
            thread = threading.Thread(
                target=run, args=(self._serve, rank), name=f"rank {rank}", daemon=True
            )
            thread.start()
            self.threads.append(thread)

    def run(self) -> None:
        """Give the ranks the turn, and return when none of them can go on."""
        if self._failure is None:
            self._hand_over(DRIVER)
        if self._failure is not None:
            raise RuntimeError("The thread ranks cannot go on.") from self._failure

    def resume(self) -> None:
        """Make the paused ranks ready to run."""
        self._ready += sorted(self._paused)
        self._paused.clear()

    def caller(self) -> int | None:
        """Return the rank that the calling thread is, if it is one."""
        return self._this_thread.rank

    def disown_caller(self) -> None:
        """Stop treating the calling thread as a rank: it was forked, and the others are gone."""
        self._this_thread.rank = None

    def rank(self) -> int:
        """Return the calling rank, and refuse any other thread."""
        rank = self._this_thread.rank
        if rank is None:
            raise self.refusal()
        return rank

    def refusal(self) -> RuntimeError:
        """The error for a thread that is no rank, but acts as one."""
        return RuntimeError(
            f"Thread {threading.current_thread().name!r} used a process group or its store, but on "
            "the threads backend only a rank's own thread can: threads and processes that a rank "
            "starts are not scheduled. Make the call on the rank's thread, or run the test on "
            'processes with @pytest.mark.ranks(backend="gloo").'
        )

    def pause(self) -> None:
        """Stop the calling rank until `resume`."""
        rank = self.rank()
        self._paused.append(rank)
        self._hand_over(rank)

    def offer(self) -> None:
        """Let the seed decide whether another rank runs before the caller goes on."""
        rank = self.rank()
        self.now += _ROUND / self._size
        if self._alarms:
            self._ring(skip_ahead=False)
        if self._ready and self.random.random() >= self._persistence and not self._keeps_turn():
            self._ready.append(rank)
            self._hand_over(rank)

    def block(self, until: Callable[[], bool], timeout: float | None = None) -> bool:
        """Run other ranks until a condition holds; return False if virtual time ran out first.

        Whoever makes the condition true must `wake` the caller.
        """
        rank = self.rank()
        deadline = None if timeout is None else self.now + timeout
        while True:
            self.run_errands()
            if until():
                return True
            if deadline is not None and self.now >= deadline:
                return False
            token = next(self._tokens)
            self._blocked[rank] = token
            if deadline is not None:
                self._set_alarm(_Alarm(deadline, token, rank))
            self._hand_over(rank)

    def wake(self, rank: int) -> None:
        """Have a rank, if it is blocked, check its condition again."""
        if self._blocked.pop(rank, None) is not None:
            self._ready.append(rank)

    def assign(self, rank: int, errand: Callable[[], None]) -> None:
        """Have a rank run a function on its own thread, even while it is blocked."""
        self._errands[rank].append(errand)
        self.wake(rank)

    def run_errands(self) -> None:
        """Run the functions that were assigned to the calling rank."""
        errands = self._errands.get(self.rank())
        while errands:
            errands.popleft()()

    def _serve(self, rank: int) -> None:
        self._this_thread.rank = rank
        self._await_turn(rank)
        while True:
            try:
                self._body(rank)
            except BaseException as error:
                self._abandon(rank, error)
            self._unfinished -= 1
            self._hand_over(rank)

    def _hand_over(self, rank: int) -> None:
        successor = self._pick()
        if successor == rank:
            return
        try:
            self._state.leave(rank)
        except BaseException as error:
            self._abandon(rank, error)
        self.running = None if successor == DRIVER else successor
        self._gates[successor].release()
        self._await_turn(rank)

    def _await_turn(self, rank: int) -> None:
        self._gates[rank].acquire()
        try:
            self._state.enter(rank)
        except BaseException as error:
            self._abandon(rank, error)

    def _abandon(self, rank: int, error: BaseException) -> None:
        """Raise an error of the harness from `run`, where no test can catch it."""
        if rank == DRIVER:
            raise error
        self._failure = error
        self.running = None
        self._gates[DRIVER].release()
        self._gates[rank].acquire()

    def _pick(self) -> int:
        if self._alarms:
            self._ring(skip_ahead=True)
        ready = self._ready
        if not ready:
            return DRIVER
        # Drawing only for a real choice keeps a lone rank that polls the outside world, however
        # many times, from changing the rest of the schedule.
        if len(ready) > 1:
            index = self.random.randrange(len(ready))
            ready[index], ready[-1] = ready[-1], ready[index]
        return ready.pop()

    def _set_alarm(self, alarm: _Alarm) -> None:
        if len(self._alarms) > 2 * self._size:
            self._alarms = list(filter(self._is_current, self._alarms))
            heapq.heapify(self._alarms)
        heapq.heappush(self._alarms, alarm)

    def _is_current(self, alarm: _Alarm) -> bool:
        return self._blocked.get(alarm.rank) == alarm.token

    def _ring(self, *, skip_ahead: bool) -> None:
        """Wake the ranks whose time has come, skipping ahead to it if nobody else can run."""
        while self._alarms:
            is_due = self._alarms[0].deadline <= self.now
            may_skip = skip_ahead and not self._ready
            if not (is_due or may_skip):
                return
            alarm = heapq.heappop(self._alarms)
            if self._is_current(alarm):
                self.now = max(self.now, alarm.deadline)
                self.wake(alarm.rank)


class Layers:
    """Several states as one. The driver has a copy of those in `inner` alone."""

    def __init__(self, inner: Sequence[RankState], outer: Sequence[RankState]) -> None:
        self._inner = tuple(inner)
        self._all = (*inner, *outer)

    def leave(self, rank: int) -> None:
        for state in reversed(self._inner if rank == DRIVER else self._all):
            state.leave(rank)

    def enter(self, rank: int) -> None:
        for state in self._inner if rank == DRIVER else self._all:
            state.enter(rank)
