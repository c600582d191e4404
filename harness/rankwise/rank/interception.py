"""Shows a process rank's real collectives to its observer.

Every c10d op passes the dispatcher's BackendSelect key, whoever calls it: Python, DDP's reducer,
a functional collective or compiled code. A kernel there leaves the group a plain gloo or NCCL
one, where a wrapping group breaks `monitored_barrier` and a dispatch mode misses other threads.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from rankwise.rank import context, torch_internals
from rankwise.rank.c10d_ops import READERS, Reader
from rankwise.rank.observer import UNOBSERVED, Observer, Wait
from rankwise.rank.torch_internals import BELOW_BACKEND_SELECT, never_compile
from rankwise.verdict.operation import Operation

_MOST_FUNCTIONAL = 4096
_AT_ONCE = nullcontext()


def observe_group_making() -> None:
    """Members wait for each other to make a group, on every backend, so it counts as a call."""

    def wrap(make: Callable[..., Any]) -> Callable[..., Any]:
        def make_group(
            size: int, rank: int, members: Any, backend: str, store: Any, name: str, **options: Any
        ) -> Any:
            arguments = (size, rank, members, backend, store, name)
            if context.running is None or backend == "fake":
                return make(*arguments, **options)
            observer = context.running.observer
            if (group := observer.name_group(name, rank, size, members)) is None:
                return make(*arguments, **options)
            ticket = observer.enter(group, Operation("new_group"))
            try:
                with observer.waiting(ticket):
                    made = make(*arguments, **options)
            except BaseException:
                observer.withdraw(ticket)
                raise
            observer.follow(made[0], group)
            return made

        def by_any_convention(*args: Any, **options: Any) -> Any:
            name = [options.pop("group_name")] if "group_name" in options else []
            return make_group(*args, *name, **options)

        never_compile(by_any_convention)
        return by_any_convention

    torch_internals.wrap_group_maker(wrap)


class Interceptor:
    def __init__(self, observer: Observer, nccl: bool) -> None:
        self._observer: Observer | None = observer
        self._nccl = nccl
        self._main_thread = threading.get_ident()
        self._tickets: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of works and futures
        # Python is handed the same Work object that we unboxed only while ours is alive.
        self._handing_over: dict[int, object] = {}
        self._by_storage: dict[int, int] = {}
        self._backward: tuple[int, list[int]] = (-1, [])
        self._libraries = [torch.library.Library(ns, "IMPL") for ns in ("c10d", "_c10d_functional")]

    def install(self) -> None:
        c10d, functional = self._libraries
        for name, read in READERS.items():
            kernel = self._kernel(getattr(torch.ops.c10d, name).default, read)
            c10d.impl(name, kernel, "BackendSelect", with_keyset=True)
        never_compile(Interceptor._wait_tensor)
        functional.impl("wait_tensor", self._wait_tensor, "BackendSelect", with_keyset=True)
        self._patch(dist.Work, "wait", Interceptor._wait)
        self._patch(dist.Work, "is_completed", Interceptor._is_completed)
        self._patch(dist.Work, "get_future", Interceptor._get_future)
        self._patch(torch.Future, "wait", Interceptor._wait)

    def stop(self) -> None:
        """For a child that the test forks: its calls are not the rank's."""
        self._observer = None

    def _kernel(self, op: Any, read: Reader) -> Callable[..., Any]:
        redispatch = torch_internals.redispatcher(op)

        def kernel(keyset: Any, *args: Any) -> Any:
            launch = partial(redispatch, keyset & BELOW_BACKEND_SELECT, *args)
            group, operation = read(*args)
            observer, tensors = self._observer, operation.inputs or operation.outputs
            first: Any = tensors[0] if tensors else args[0]
            if observer is None or getattr(first, "is_meta", False):
                return launch()
            stream = _current_stream() if self._nccl and tensors and first.is_cuda else None
            observer.launching.add(thread := threading.get_ident())
            try:
                ticket = observer.enter(torch_internals.unbox_group(group), operation, stream)
                if ticket == UNOBSERVED:
                    return launch()
                # A monitored barrier waits inside the call, and NCCL connects there.
                blocks = operation.op == "monitored_barrier" or stream is not None
                try:
                    with Wait(observer, (ticket,)) if blocks else _AT_ONCE:
                        result = launch()
                except BaseException:
                    if operation.op != "monitored_barrier":
                        observer.withdraw(ticket)
                    raise
            finally:
                observer.launching.discard(thread)
            if self._note_caller(observer, sys._getframe().f_back, ticket, operation):
                self._follow_work(observer, result, ticket, operation, stream)
            else:
                observer.claimed(ticket)
            return result

        never_compile(kernel)
        return kernel

    def _follow_work(
        self, observer: Observer, result: Any, ticket: int, operation: Operation, stream: int | None
    ) -> None:
        boxed = result[1] if isinstance(result, tuple) else result
        if boxed is not None and (work := torch_internals.unbox_work(boxed)) is not None:
            self._tickets[work] = ticket
            self._handing_over[threading.get_ident()] = work
            return
        observer.claimed(ticket)
        # NCCL returns no work for a blocking collective, nor for a message in a batch.
        if stream is not None and operation.op not in ("send", "recv"):
            observer.fence(ticket, stream)

    def _note_caller(
        self, observer: Observer, caller: FrameType | None, ticket: int, operation: Operation
    ) -> bool:
        """Arrange to see the wait if C++ will do it. Returns whether Python may get the work."""
        if caller is None or caller.f_code.co_name == "_engine_run_backward":
            self._wait_at_end_of_backward(observer, ticket)
            return False
        if caller.f_code.co_filename.endswith("torch/_ops.py"):
            if len(self._by_storage) > _MOST_FUNCTIONAL:
                self._by_storage.clear()
            for tensor in operation.outputs or operation.inputs:
                if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                    self._by_storage[torch_internals.storage_key(tensor)] = ticket
            return False
        observer.made_by(caller, ticket)
        return caller.f_code.co_name not in _CPP_WAITS

    def _wait_at_end_of_backward(self, observer: Observer, ticket: int) -> None:
        backward = torch_internals.current_backward()
        if backward == -1:
            return
        if self._backward[0] != backward:
            tickets: list[int] = []
            self._backward = backward, tickets

            # DDP queues its wait after its last bucket's call, so it runs between these two.
            def before() -> None:
                observer.set_waits(self._main_thread, tuple(tickets))
                torch_internals.at_end_of_backward(after)

            def after() -> None:
                observer.set_waits(self._main_thread, ())

            torch_internals.at_end_of_backward(before)
        self._backward[1].append(ticket)

    def _wait_tensor(self, keyset: Any, tensor: torch.Tensor) -> Any:
        op, keyset = torch.ops._c10d_functional.wait_tensor.default, keyset & BELOW_BACKEND_SELECT
        if self._observer is None or tensor.is_sparse:
            return op.redispatch(keyset, tensor)
        ticket = self._by_storage.pop(torch_internals.storage_key(tensor), UNOBSERVED)
        with self._observer.waiting(ticket):
            return op.redispatch(keyset, tensor)

    def _patch(self, owner: type, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def method(work: Any, *args: Any, **kwargs: Any) -> Any:
            ticket = self._tickets.get(work)
            if ticket is None or self._observer is None:
                return original(work, *args, **kwargs)
            self._handing_over.pop(threading.get_ident(), None)  # it holds the call's tensors
            return replacement(self, self._observer, ticket, original, work, *args, **kwargs)

        never_compile(method)
        setattr(owner, name, method)

    def _wait(
        self, observer: Observer, ticket: int, wait: Any, work: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with observer.waiting(ticket, timed=any((*args, *kwargs.values()))):
            result = wait(work, *args, **kwargs)
        if self._nccl and isinstance(work, dist.Work):
            observer.fence(ticket, _current_stream())
        if observer.receives_from_any(ticket):
            observer.received(ticket, torch_internals.source_of(work))
        return result

    def _is_completed(self, observer: Observer, ticket: int, is_completed: Any, work: Any) -> Any:
        if completed := is_completed(work):
            observer.claimed(ticket)
        return completed

    def _get_future(self, observer: Observer, ticket: int, get_future: Any, work: Any) -> Any:
        future = get_future(work)
        observer.claimed(ticket)
        self._tickets[future] = ticket
        self._wait_at_end_of_backward(observer, ticket)  # as DDP does for a comm hook's future
        return future


def _current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


# Callers of C++ code that keeps the work to itself. Holding it here would keep its tensors alive.
_CPP_WAITS = frozenset(
    {
        "_distributed_broadcast_coalesced",
        "_pre_forward",
        "_sync_params_and_buffers",
        "_verify_param_shape_across_processes",
    }
)
