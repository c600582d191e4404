"""Watches the worlds of this process's children, on a thread, while the test runs as it would have.

A verdict normally waits for the end of the test's phase. Only when the test is proved to hang are
ranks killed, so that their launcher returns.
"""

import _thread
import os
import select
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing import util
from time import monotonic, sleep
from typing import NamedTuple

from rankwise.launch.children import caller, internals
from rankwise.launch.children.caller import Waiting
from rankwise.launch.children.family import Family
from rankwise.launch.children.switchboard import Switchboard
from rankwise.launch.children.world import World
from rankwise.launch.failure import RankFailure
from rankwise.rank.child_messages import Terms
from rankwise.verdict.verdicts import Verdict

_SECONDS_PER_ROUND = 0.1
_SECONDS_BETWEEN_READS = 0.005  # waking for each message would take a core from the ranks
# Counted in probes that every rank has answered, so that a busy machine gets longer.
_ROUNDS_WHILE_AWAITED = 15
_ROUNDS_OTHERWISE = 120  # longer than a short timeout, after which the test may end them itself
_ROUNDS_TO_RETURN = 30  # for a launcher whose ranks have been killed
_ROUNDS_AT_EXIT = 30  # for ranks that are out of step, of which nothing more can be proved
_ROUNDS_FOR_STACKS = 5
_INTERRUPT = signal.SIGURG  # its default action is to do nothing


class Review(NamedTuple):
    """What the children did in one phase of a test."""

    watched: bool  # a world made calls, and all its ranks reported them
    missed: bool  # a world made calls that could not all be judged
    verdict: Verdict | None = None
    forced: bool = False  # ranks were killed for it
    excused: Verdict | None = None  # a mismatch that the test saw, and passed
    overlooked: Verdict | None = None  # a rank's failure that the launcher never asked about


class Watcher:
    """Make it on the thread that runs the tests. Its own thread starts with the first child."""

    def __init__(self, timeout: float | None, strict: bool) -> None:
        self._timeout = timeout
        self._switchboard = Switchboard()
        self._terms = Terms(self._switchboard.address, strict)
        self._family = Family(self._open)
        self._caller = threading.get_ident()
        self._lock = threading.Lock()
        self._listening = self._closed = self._interrupting = self._session_over = False
        self._began = monotonic()
        self._rounds_awaited = 0  # for which the caller has been waiting for its children
        self._able_to_act: set[int] = set()  # the children that might end that wait
        self._rounds_overdue = 0
        self._forced: Verdict | None = None
        self._failure: BaseException | None = None  # of the watching thread
        if threading.current_thread() is threading.main_thread():
            signal.signal(_INTERRUPT, self._raise_verdict)

    def review(self, passed: bool) -> Review:
        """End a phase. A rank reports a call before making it, so nothing is still on its way."""
        with self._lock:
            if self._failure:
                raise RuntimeError("rankwise could not watch the ranks") from self._failure
            self._switchboard.take_news()
            worlds = list(self._switchboard.worlds)
            for world in worlds:
                world.dismiss(self._family.dismissed)
            watched = [self._has_seen_all_of(world) for world in worlds if world.active]
            review = Review(any(watched), missed=not all(watched))
            if self._forced:
                review = Review(watched=True, missed=False, verdict=self._forced, forced=True)
            for world in worlds:
                if review.verdict is None and world.troubled:
                    review = self._judged(review, world, passed)
                world.move_on()
                if world.over:
                    del self._switchboard.worlds[world]
            self._forced, self._interrupting = None, False
            self._began, self._rounds_overdue = monotonic(), 0
        return review

    def close(self) -> None:
        """Python's exit joins the children that tests left running, so they stay watched."""
        self._family.close()
        self._session_over = True
        if internals.live_children():
            util.Finalize(None, self._stop, exitpriority=-1)  # below 0 is after the joining
        else:
            self._stop()

    def _stop(self) -> None:
        with self._lock:
            self._closed = True
            self._switchboard.close()

    def _has_seen_all_of(self, world: World) -> bool:
        """A pool that lives on may yet match a call in a later test, or never."""
        pooled = any(self._family.is_worker(each.pid) for each in world.members.values())
        return world.watched and not (pooled and world.has_unmatched_calls and not world.over)

    def _judged(self, review: Review, world: World, passed: bool) -> Review:
        codes = self._family.exit_codes
        if not passed:
            return review._replace(verdict=world.verdict(codes))
        verdict = world.hidden_fault(codes)
        if verdict and verdict.kind == "mismatch" and world.has_felt_mismatch(codes):
            return review._replace(excused=verdict)
        if verdict is None and world.has_overlooked_failure(codes, self._family.left_to_end):
            stopped = dict.fromkeys(self._family.stopped, -signal.SIGTERM)
            return review._replace(overlooked=world.verdict_on_wait({**stopped, **codes}))
        return review._replace(verdict=verdict)

    def _open(self) -> Terms:
        with self._lock:
            if not self._listening:
                self._listening = True
                # Not a `threading.Thread`, which tests that count their threads would find.
                _thread.start_new_thread(self._listen, ())
        return self._terms

    def _listen(self) -> None:
        sys.settrace(None)
        next_round = monotonic()
        try:
            while True:
                with self._lock:
                    if self._closed:
                        return
                    self._switchboard.take_news()
                    if monotonic() >= next_round:
                        self._take_round()
                        if self._session_over:
                            self._end_ranks_out_of_step()
                        next_round = monotonic() + _SECONDS_PER_ROUND
                    poller = select.poll()
                    for descriptor in self._switchboard.descriptors():
                        poller.register(descriptor, select.POLLIN)
                sleep(_SECONDS_BETWEEN_READS)
                poller.poll(max(0, next_round - monotonic()) * 1000)
        except BaseException as error:
            self._failure = error
            self._switchboard.close()  # else the ranks would block on their reports

    def _take_round(self) -> None:
        worlds = [world for world in self._switchboard.worlds if world.judged]
        if not any(world.active or world.failed for world in worlds):
            self._began = monotonic()  # the limit leaves out the children's imports
        overdue = self._timeout is not None and monotonic() > self._began + self._timeout
        self._rounds_overdue += overdue
        worlds = [world for world in worlds if world.troubled or (overdue and world.active)]
        waiting = caller.waiting_of(self._caller) if worlds or self._forced else None
        self._count_wait(waiting)
        for world in worlds:
            verdict = self._verdict_on_hang(world, waiting)
            if verdict:
                self._end(world, verdict, waiting)
            else:
                self._switchboard.probe(world)
        if self._forced and self._rounds_awaited > _ROUNDS_TO_RETURN:
            self._rounds_awaited, self._interrupting = 0, True
            signal.pthread_kill(self._caller, _INTERRUPT)

    def _count_wait(self, waiting: Waiting | None) -> None:
        self._rounds_awaited = self._rounds_awaited + 1 if waiting else 0
        if waiting and waiting.backlog is None and not self._forced:
            before, self._able_to_act = self._able_to_act, self._family.able_to_act()
            if before - self._able_to_act:  # its last act may have been to answer
                self._rounds_awaited = 0

    def _verdict_on_hang(self, world: World, waiting: Waiting | None) -> Verdict | None:
        codes = self._family.exit_codes
        if self._timeout and self._rounds_overdue > _ROUNDS_FOR_STACKS:
            if world.at_work():
                return world.verdict_on_time(codes, self._timeout)
            if waiting and self._is_awaited_in_vain(world, waiting):
                return world.verdict_on_wait(codes)
        awaited = self._rounds_awaited > _ROUNDS_WHILE_AWAITED
        if waiting and awaited and world.has_stood_still(_ROUNDS_WHILE_AWAITED):
            if not self._is_waiting_for(world, waiting):
                return world.verdict_on_standstill(codes, idle_is_final=False)
            verdict = world.verdict_on_standstill(codes, idle_is_final=True)
            if verdict is None and self._is_awaited_in_vain(world, waiting):
                return world.verdict_on_wait(codes)
            return verdict
        if not world.over and world.has_stood_still(_ROUNDS_OTHERWISE):
            return world.verdict_on_standstill(codes, idle_is_final=False)
        return None

    def _is_waiting_for(self, world: World, waiting: Waiting) -> bool:
        """Whether only this world can end the wait, so that its idle ranks get no more to do."""
        members = world.members.values()
        if waiting.backlog is None:
            others = self._able_to_act - {each.pid for each in members}
            return waiting.for_elastic or not others
        holders = [*world.at_work(), *(each for each in members if each.died)]
        queue, tasks = waiting.backlog
        return 0 < tasks <= sum(self._family.works_for(each.pid, queue) for each in holders)

    def _is_awaited_in_vain(self, world: World, waiting: Waiting) -> bool:
        """Whether a rank has ended without its result, and its launcher will never notice."""
        notices = waiting.for_elastic or (waiting.backlog and not waiting.result)
        # A pool's worker outlives its task's error, which only a wait for that task hears of.
        failed = any(
            each.died or (each.error and (each.gone or waiting.backlog is None))
            for each in world.members.values()
        )
        return failed and not (notices or world.at_work())

    def _end(self, world: World, verdict: Verdict, waiting: Waiting | None) -> None:
        if self._session_over:
            _say_at_exit(str(verdict))
        else:
            self._forced = self._forced or verdict
        self._rounds_awaited = 0
        _kill_ranks_at_work(world)
        world.judged = False
        if waiting and waiting.result and self._is_waiting_for(world, waiting):
            internals.fail_tasks_behind(waiting.result, _failure_for(verdict))

    def _end_ranks_out_of_step(self) -> None:
        for world in self._switchboard.worlds:
            if world.judged or not caller.waiting_of(self._caller):
                continue
            if world.at_work() and world.has_stood_still(_ROUNDS_AT_EXIT):
                _say_at_exit("they still waited for each other after a fault.")
                _kill_ranks_at_work(world)
            else:
                self._switchboard.probe(world)

    def _raise_verdict(self, *_: object) -> None:
        interrupting, self._interrupting = self._interrupting, False
        if interrupting and self._forced:
            raise _failure_for(self._forced)


def _kill_ranks_at_work(world: World) -> None:
    """Idle ranks are spared: one of a pool's holds the lock on its queue."""
    for member in world.at_work():
        with suppress(ProcessLookupError):
            os.kill(member.pid, signal.SIGKILL)
    world.stir()


def _say_at_exit(why: str) -> None:
    print(f"rankwise: ended ranks that a test left running: {why}", file=sys.stderr, flush=True)


def _failure_for(verdict: Verdict) -> RankFailure:
    return RankFailure(str(verdict), verdict.kind, verdict.blamed)
