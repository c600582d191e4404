"""Puts a communicator's calls on the device's streams, and gives the caller their work.

A call never blocks the host. The device asks for it to be waited for when something needs it over.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from rankwise.devices import virtual
from rankwise.dispatch import waits
from rankwise.dispatch.hooks import Stage
from rankwise.nccl import internals
from rankwise.nccl.communicator import Communicator, Task
from rankwise.nccl.network import Network
from rankwise.nccl.routes import Route
from rankwise.verdict.race import NCCL_STREAM

__tracebackhide__ = True

# As on a GPU, the host blocks once it is this many calls or kernels ahead.
MOST_QUEUED = 1024

_tasks: WeakKeyDictionary[virtual.Job, Task] = WeakKeyDictionary()


class Host(NamedTuple):
    """How a rank blocks, and how it says what for."""

    network: Network
    # Takes the tickets, and whether the wait has a limit.
    waiting: Callable[[Sequence[int], bool], AbstractContextManager[object]]


class Launch(NamedTuple):
    """A call that is ready to be queued."""

    name: str
    route: Route | None  # None if it is dropped
    ticket: int
    results: Sequence[torch.Tensor]


class Queue:
    """A communicator and its stream. `timeout` gives the group's limit, if it is a short one."""

    def __init__(
        self,
        host: Host,
        communicator: Communicator,
        device: torch.device,
        timeout: Callable[[], float | None],
    ) -> None:
        self._host, self._communicator, self._timeout = host, communicator, timeout
        self._stream = virtual.private_stream(device, NCCL_STREAM)
        self._jobs: deque[virtual.Job] = deque()

    def launch(self, launches: Sequence[Launch], asynchronous: bool) -> "Results":
        if self._communicator.error:
            self._raise(f"NCCL communicator was aborted. {self._communicator.error}")
        self._end_finished_jobs()
        self._host.network.let_others_run(polling=False)
        routes = [each.route for each in launches if each.route]
        reads = [tensor for route in routes for tensor in route.reads]
        writes = [tensor for route in routes for tensor in route.writes]
        tickets = [each.ticket for each in launches]
        # A blocking call runs on the current stream, but still in its place in the queue.
        current = torch.cuda.current_stream(self._stream.device)
        stream, other = (self._stream, current) if asynchronous else (current, self._stream)
        task = Task(self._communicator, routes, tickets)
        if routes or asynchronous:
            stream.wait_stream(other)
        if routes:
            job = virtual.enqueue(
                launches[0].name if len(launches) == 1 else "a batch",
                stream,
                reads=reads,
                writes=writes,
                wait=functools.partial(self._wait, task),
                poll=functools.partial(self._poll, task),
            )
            place(task, job)
            self._jobs.append(job)
            self._communicator.submit(task)
            if not asynchronous:
                other.wait_stream(stream)
        else:
            task.done = True
        for each in launches:
            # Torch tells the allocator of a message's memory, and of a buffer of its own.
            if each.name in ("send", "recv") or (each.route and each.route.stacked):
                each.results[0].record_stream(stream)
        results = Results(tensor for each in launches for tensor in each.results)
        results.stream, results.event = stream, stream.record_event()
        results.unwaited = [*reads, *writes] if asynchronous else []
        results.block = functools.partial(self._wait, task)
        return results

    def finish(self) -> None:
        """Wait for the calls that are queued."""
        if not self._communicator.error:
            self._stream.synchronize()

    def abort(self, reason: str) -> None:
        if not self._communicator.error:
            self._communicator.is_known_to_host = True
        self._communicator.close(reason)
        while self._jobs:
            self._jobs.popleft().end()

    def _end_finished_jobs(self) -> None:
        jobs = self._jobs
        if len(jobs) >= MOST_QUEUED and not jobs[0].is_over:
            jobs[0].wait()
        while jobs and (jobs[0].is_over or (_tasks[jobs[0]].done and not _tasks[jobs[0]].error)):
            jobs.popleft().end()

    def _wait(self, task: Task, seconds: float | None = None) -> None:
        limit = seconds or self._timeout()
        with self._host.waiting(task.tickets, limit is not None):
            if not self._host.network.block(lambda: task.done, limit):
                milliseconds = round(1000 * (limit or 0))
                self._raise(
                    f"Watchdog caught collective operation timeout: a call ran for {milliseconds} "
                    "milliseconds before timing out."
                )
            if task.error:
                self._raise(task.error)

    def _poll(self, task: Task) -> bool:
        if not task.done:
            self._host.network.let_others_run(polling=True)
        if task.error:
            self._raise(task.error)
        return task.done

    def _raise(self, error: str) -> NoReturn:
        self._communicator.is_known_to_host = True
        self.abort(error)
        raise dist.DistBackendError(error)


def place(task: Task, job: virtual.Job) -> None:
    """Put a task where its job is: behind all that the job's stream waits for."""
    task.after = tasks_of(job.predecessors())
    _tasks[job] = task


def tasks_of(jobs: Sequence[virtual.Job]) -> list[Task]:
    return [_tasks[job] for job in jobs if job in _tasks]


def tickets_ahead(device: torch.device) -> list[int]:
    """Those of each queue's last call that the current stream waits for, in whatever way."""
    last = {task.runner: task for task in tasks_of(virtual.jobs_ahead(device))}
    return [ticket for task in last.values() if not task.done for ticket in task.tickets]


class Results(list[torch.Tensor]):
    """The value of a work's future, which is the one part of a C++ work that Python can own."""

    stream: torch.Stream
    event: torch.Event
    unwaited: list[torch.Tensor]  # kept, as NCCL does, so that their memory is not given out again
    block: Callable[[float | None], None]
    blocks_host = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Torch pickles a future's value to find its tensors."""
        return list, (list(self),)

    def __del__(self) -> None:
        for tensor in getattr(self, "unwaited", ()):
            tensor.record_stream(self.stream)

    def as_work(self) -> dist.Work:
        """Its future is complete at once, and carries the stream's order with it."""
        with torch.cuda.stream(self.stream):  # type: ignore[arg-type]
            future: torch.futures.Future[Results] = torch.futures.Future(
                devices=[self.stream.device]
            )
            future.set_result(self)
        return internals.work_of(future)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        if timeout and timeout > timedelta(0):
            self.block(timeout.total_seconds())
            self.event.synchronize()
        elif self.blocks_host:
            torch.cuda.current_stream(self.stream.device).synchronize()
        return True

    def synchronize(self) -> None:
        self.event.wait(torch.cuda.current_stream(self.stream.device))
        self.unwaited = []

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self.event.query()

    def result(self) -> list[torch.Tensor]:
        return list(self)


def answer_for_works() -> None:
    """Have Python's calls to one of these works reach its `Results`."""
    for name in ("wait", "synchronize", "block_current_stream", "is_completed", "result"):
        waits.add_hook(dist.Work, name, Stage.SIMULATE, functools.partial(_answer, name))


def _answer(name: str, proceed: waits.Method, work: dist.Work, *args: Any, **kwargs: Any) -> object:
    results = _results_of(work)
    if results is None:
        return proceed(work, *args, **kwargs)
    return getattr(results, name)(*args, **kwargs)


def _results_of(work: dist.Work) -> Results | None:
    if type(work) is not dist.Work:
        return None
    try:
        future = internals.future_of(work)
        value = internals.value_of(future) if future.done() else None
    except RuntimeError:  # it is another backend's, and has no future or has failed
        return None
    return value if isinstance(value, Results) else None
