"""The hooks that find out when a process rank waits for gloo. NCCL has `nccl_calls`.

Python waits on a work or a future, a functional collective on a tensor, and DDP in C++. A thread
group needs none of this, as every wait for one of its calls reaches code of its own.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from rankwise.backends import LONGEST_SHORT_TIMEOUT
from rankwise.dispatch import calls, internals, waits
from rankwise.dispatch.hooks import Stage
from rankwise.rank import context, torch_internals
from rankwise.rank.observer import Observer, Wait
from rankwise.verdict.operation import UNOBSERVED

# Results that are never waited for are forgotten once there are this many.
_MOST_FUNCTIONAL = 4096


@functools.cache
def install() -> None:
    """Track the waits of this process's rank, from now on and in forks of this process."""
    tracker = _tracker()
    calls.add_hook(Stage.FOLLOW, tracker.follow_call)
    waits.add_tensor_hook(Stage.FOLLOW, tracker.wait_for_tensors)
    waits.add_hook(dist.Work, "wait", Stage.FOLLOW, tracker.wait)
    waits.add_hook(dist.Work, "is_completed", Stage.FOLLOW, tracker.is_completed)
    waits.add_hook(dist.Work, "get_future", Stage.FOLLOW, tracker.get_future)
    waits.add_hook(internals.Future, "wait", Stage.FOLLOW, tracker.wait)
    waits.add_hook(internals.Future, "then", Stage.FOLLOW, tracker.add_callback)
    waits.add_hook(internals.Future, "add_done_callback", Stage.FOLLOW, tracker.add_callback)
    waits.add_hook(dist.Store, "get", Stage.FOLLOW, wait_on_store)
    waits.add_hook(dist.Store, "multi_get", Stage.FOLLOW, wait_on_store)
    waits.add_hook(dist.Store, "wait", Stage.FOLLOW, wait_on_store)
    os.register_at_fork(after_in_child=tracker.forget_calls)


def forget_calls() -> None:
    """For a process whose rank gets a new observer, which numbers its tickets afresh."""
    _tracker().forget_calls()


@functools.cache
def _tracker() -> "WaitTracker":
    return WaitTracker()


class WaitTracker:
    """Remembers which call each work, future and functional result stands for."""

    def __init__(self) -> None:
        self._tickets: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # of works and futures
        self._tickets_by_storage: dict[int, int] = {}
        # Python is handed the very Work object that a hook saw only while that object is alive.
        self._latest_works: dict[int, dist.Work] = {}  # by thread
        self._backward = internals.NO_BACKWARD
        self._tickets_of_backward: list[int] = []

    def forget_calls(self) -> None:
        """In a forked child, the parent's tickets mean nothing."""
        self._tickets.clear()
        self._tickets_by_storage.clear()

    def follow_call(self, proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
        ticket = call.ticket
        if ticket == UNOBSERVED or context.running is None or call.stream is not None:
            return proceed(call)
        observer = context.running.observer
        if call.operation.op == "monitored_barrier":  # it waits inside the call
            with Wait(observer, (ticket,)):
                work = proceed(call)
        else:
            work = proceed(call)

        if self._note_caller(observer, call) and work is not None:
            self._tickets[work] = ticket
            self._latest_works[threading.get_ident()] = work
        else:
            observer.claimed(ticket)
        return work

    def wait(
        self, proceed: waits.Method, handle: object, *args: object, **kwargs: object
    ) -> object:
        """Wait for a work or a future."""
        rank = context.running
        ticket = self._take_up(handle)
        if rank is None or ticket is None:
            return proceed(handle, *args, **kwargs)
        observer = rank.observer
        has_timeout = any(args) or any(kwargs.values())
        with observer.waiting(ticket, timed=has_timeout):
            result = proceed(handle, *args, **kwargs)
        if observer.receives_from_any(ticket) and isinstance(handle, dist.Work):
            observer.received(ticket, torch_internals.source_of(handle))
        return result

    def is_completed(self, proceed: Callable[[dist.Work], bool], work: dist.Work) -> bool:
        ticket = self._take_up(work)
        completed = proceed(work)
        if ticket is not None and context.running is not None:
            context.running.observer.polled(ticket, completed)
        return completed

    def add_callback(
        self, proceed: waits.Method, future: object, callback: Callable[[object], object]
    ) -> object:
        """A callback runs on a thread of torch's own, and may make a call there."""
        ticket = self._tickets.get(future)
        if ticket is None or context.running is None:
            return proceed(future, callback)
        callbacks = context.running.observer.callbacks
        key = object()

        def run_callback(done: object) -> object:
            del callbacks[key]  # its thread now shows in the stacks
            return callback(done)

        callbacks[key] = ticket
        chained = proceed(future, run_callback)
        if chained is not None:
            self._tickets[chained] = ticket
        return chained

    def get_future(self, proceed: Callable[[dist.Work], object], work: dist.Work) -> object:
        ticket = self._take_up(work)
        future = proceed(work)
        if ticket is not None and context.running is not None:
            observer = context.running.observer
            observer.claimed(ticket)
            self._tickets[future] = ticket
            self._wait_at_end_of_backward(observer, ticket)  # as DDP does for a comm hook's future
        return future

    def wait_for_tensors(
        self,
        proceed: waits.WaitForTensors,
        tensors: Sequence[torch.Tensor],
        wait: Callable[[], object],
    ) -> object:
        keys = [torch_internals.storage_key(tensor) for tensor in tensors if not tensor.is_sparse]
        known = self._tickets_by_storage
        tickets = [known.pop(key) for key in keys if key in known]
        if not tickets or context.running is None:
            return proceed(tensors, wait)
        with context.running.observer.waiting(*tickets):
            return proceed(tensors, wait)

    def _take_up(self, handle: object) -> int | None:
        """Return the ticket of a work or future that has reached Python, if it has one."""
        ticket = self._tickets.get(handle)
        if ticket is not None:
            self._latest_works.pop(threading.get_ident(), None)  # it holds the call's tensors
        return ticket

    def _note_caller(self, observer: Observer, call: calls.Call) -> bool:
        """Arrange to see the wait if C++ will do it. Return whether Python may get the work."""
        caller = call.caller
        if caller is None or caller.f_code.co_name == torch_internals.RUNS_BACKWARD:
            self._wait_at_end_of_backward(observer, call.ticket)
            return False
        if caller.f_code.co_filename.endswith(torch_internals.CALLS_OPERATORS):
            self._note_functional(call)
            return False
        observer.made_by(caller, call.ticket)
        # Holding a work that C++ keeps to itself would keep its tensors alive.
        return caller.f_code.co_name not in torch_internals.WAIT_IN_CPP

    def _note_functional(self, call: calls.Call) -> None:
        if len(self._tickets_by_storage) > _MOST_FUNCTIONAL:
            self._tickets_by_storage.clear()
        for tensor in call.operation.outputs or call.operation.inputs:
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                self._tickets_by_storage[torch_internals.storage_key(tensor)] = call.ticket

    def _wait_at_end_of_backward(self, observer: Observer, ticket: int) -> None:
        backward = internals.current_backward()
        if backward == internals.NO_BACKWARD:
            return
        if backward != self._backward:
            self._backward = backward
            self._tickets_of_backward = []
            _surround_wait_of_ddp(observer, self._tickets_of_backward)
        self._tickets_of_backward.append(ticket)


def wait_on_store(
    proceed: waits.Method, store: dist.Store, *args: object, **kwargs: object
) -> object:
    """Note a wait for a key. It proves no deadlock, as any process may set that."""
    rank = context.running
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, timedelta)]
    limit = given[0] if given else store.timeout  # type: ignore[attr-defined]
    if rank is None or timedelta(0) < limit <= LONGEST_SHORT_TIMEOUT:
        return proceed(store, *args, **kwargs)
    thread = threading.get_ident()
    rank.observer.store_waits.add(thread)
    try:
        return proceed(store, *args, **kwargs)
    finally:
        rank.observer.store_waits.discard(thread)


def _surround_wait_of_ddp(observer: Observer, tickets: list[int]) -> None:
    """DDP queues its wait after its last bucket's call, so it runs between these two callbacks."""
    main_thread = threading.main_thread().ident or 0

    def before() -> None:
        observer.set_waits(main_thread, tuple(tickets))
        internals.at_end_of_backward(after)

    def after() -> None:
        observer.set_waits(main_thread, ())

    internals.at_end_of_backward(before)
