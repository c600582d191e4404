"""Futures of calls. Waiting on torch's own would block the thread without giving up the turn."""

import os
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Protocol

import torch

from rankwise.dispatch import waits
from rankwise.dispatch.hooks import Stage
from rankwise.fake import internals
from rankwise.fake.exchange import Part
from rankwise.fake.scheduler import Scheduler
from rankwise.fake.sleep import poll_failed
from rankwise.verdict.operation import Watcher

Future = torch.futures.Future[Any]

# Virtual seconds for which attaching a callback waits, in the hope of running it at once. A rank
# may next wait for the callback's effect in a way that cannot hand over, such as on an Event.
_CALLBACK_PATIENCE = 2.0


class Promised(Protocol):
    """The work behind a future."""

    part: Part
    ticket: int
    watcher: Watcher

    def value(self) -> object: ...


class Promises:
    """Completes each future on the thread of the rank that took it, and so runs its callbacks."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pending: defaultdict[int | None, dict[Future, Promised]] = defaultdict(dict)
        self._due: defaultdict[int, deque[Future]] = defaultdict(deque)
        self._done: Callable[[Future], bool] = internals.Future.done
        self._then: Callable[[Future, Callable[[Future], object]], Future] = internals.Future.then

    def install(self) -> None:
        for name, prelude in (
            ("wait", self._before_wait),
            ("done", self._before_done),
            ("then", self._before_callback),
            ("add_done_callback", self._before_callback),
        ):
            waits.add_hook(internals.Future, name, Stage.SIMULATE, self._hook_with(prelude))
        os.register_at_fork(after_in_child=self._pending.clear)

    def future_of(self, work: Promised) -> Future:
        trigger = Future()
        # Only an error raised by a callback reaches the futures chained to this one.
        unclaimed = [work]
        future = self._then(trigger, lambda _: unclaimed.pop().value())
        pending = self._pending[work.part.owner]
        pending[future] = work

        def complete() -> None:
            del pending[future]
            trigger.set_result(None)

        if work.part.done:
            self._scheduler.assign(work.part.owner, complete)
        else:
            work.part.errand = complete
        if internals.in_backward():
            self._complete_for_backward(work.part.owner, future)
        return future

    def _complete_for_backward(self, rank: int, future: Future) -> None:
        """Complete a future before DDP waits for it in C++, where nothing can hand over."""
        pending = self._pending[rank]
        due = self._due[rank]
        due.append(future)

        def complete_all() -> None:
            # Those of an outer backward pass too, since DDP may finish in an inner one.
            while due:
                self._before_wait(due.popleft(), pending)

        if internals.accumulating_gradient():
            # DDP queues its own wait only after it has started the last bucket.
            internals.at_end_of_backward(complete_all)
        else:
            complete_all()

    def _hook_with(self, prelude: Callable[[Future, dict[Future, Promised]], None]) -> waits.Method:
        """Make a hook that runs `prelude` first, if the future may need other ranks to run."""

        def hook(proceed: waits.Method, future: Future, *args: object) -> object:
            rank = self._scheduler.caller()
            if rank is None and any(future in each for each in list(self._pending.values())):
                raise self._scheduler.refusal()
            pending = self._pending.get(rank)
            if pending and not self._done(future):
                prelude(future, pending)
            return proceed(future, *args)

        return hook

    def _before_wait(self, future: Future, pending: dict[Future, Promised]) -> None:
        while pending and not self._done(future):
            self._await_one(future, pending)

    def _await_one(self, future: Future, pending: dict[Future, Promised]) -> None:
        # A chained future does not say which call it comes from, so with several to choose from
        # the wait is reported as one that proves nothing.
        awaited = future if future in pending else next(iter(pending))
        work = pending[awaited]
        guessed = awaited is not future and len(pending) > 1
        with work.watcher.waiting(work.ticket, timed=guessed):
            self._scheduler.block(lambda: self._done(future) or awaited not in pending)

    def _before_done(self, future: Future, pending: dict[Future, Promised]) -> None:
        self._scheduler.offer()
        self._scheduler.run_errands()
        if not self._done(future):
            poll_failed(self._scheduler)

    def _before_callback(self, future: Future, pending: dict[Future, Promised]) -> None:
        self._scheduler.block(lambda: self._done(future) or not pending, _CALLBACK_PATIENCE)
