"""Work on a stream whose values arrive later, as a collective's do.

A kernel computes its values as it is launched, and only its place in the order is noted. A job is
launched without blocking the host, and is waited for when something ordered after it needs it to be
over: a synchronisation, or a kernel that uses its bytes. If that takes long, the kernel becomes a
job itself.
"""

import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from rankwise.devices.virtual import internals
from rankwise.devices.virtual.library import native

_numbers = itertools.count(1)
_unfinished: dict[int, "Job"] = {}
_finishing_early: set[int] = set()  # threads


@dataclass(frozen=True, eq=False)
class Job:
    """One piece of work. `wait` blocks until its values are in place; `poll` asks if they are."""

    number: int
    wait: Callable[[], object]
    poll: Callable[[], bool]

    @property
    def is_over(self) -> bool:
        return self.number not in _unfinished

    def predecessors(self) -> list["Job"]:
        """The unfinished jobs that must be over before this one starts, oldest first."""
        return [
            job
            for number, job in list(_unfinished.items())
            if number < self.number and native.job_precedes(number, self.number)
        ]

    def end(self) -> None:
        """Say that the values are in place. That orders nothing: only streams and events do."""
        _unfinished.pop(self.number, None)
        native.end_job(self.number)


class Backlog(Protocol):
    """Runs the kernels that have become jobs, each once its predecessors are over."""

    def should_queue(self, needed: Sequence[Job]) -> bool:
        """Whether a kernel that needs these jobs is better queued than waited for."""

    def add(self, number: int, run: Callable[[bool], str]) -> None:
        """`run` takes whether the kernel is to run or be dropped, and returns its error or ""."""


_backlog: Backlog | None = None


def use_backlog(backlog: Backlog) -> None:
    global _backlog
    _backlog = backlog


def new_number() -> int:
    return next(_numbers)


def track(number: int, wait: Callable[[], object], poll: Callable[[], bool]) -> Job:
    job = _unfinished[number] = Job(number, wait, poll)
    return job


def enqueue(
    name: str,
    stream: torch.Stream,
    *,
    reads: Sequence[torch.Tensor] = (),
    writes: Sequence[torch.Tensor] = (),
    wait: Callable[[], object] = lambda: None,
    poll: Callable[[], bool] = lambda: True,
) -> Job:
    """Put work on `stream`, at the user's current line. It never blocks, and keeps no tensor."""
    job = track(new_number(), wait, poll)
    tensors = [*writes, *reads]
    addresses = (ctypes.c_void_p * len(tensors))(*map(internals.address_of, tensors))
    place = stream.device_index, stream.stream_id
    if not native.start_job(
        job.number, name.encode(), *place, addresses, len(tensors), len(writes)
    ):
        raise RuntimeError(f"the report of a race with {name} was interrupted")
    return job


def jobs_ahead(device: torch.device) -> list[Job]:
    """The unfinished jobs that the device's current stream waits for, oldest first."""
    marker = enqueue("nothing", torch.cuda.current_stream(device))
    try:
        return marker.predecessors()
    finally:
        marker.end()


def finish_ahead(device: torch.device, early: bool = True) -> None:
    """Wait for those, before a host view is used. It is `early` if a GPU's host would not wait."""
    numbers = [job.number for job in jobs_ahead(device)]
    if early:
        finish_early(numbers, may_be_late=False)
    else:
        finish(numbers, blocking=True)


def finish(numbers: Sequence[int], blocking: bool) -> bool:
    """Wait for these jobs in turn, or only poll them. Returns whether all are over."""
    for number in numbers:
        job = _unfinished.get(number)
        if job is None:
            continue
        if blocking:
            job.wait()
        elif not job.poll():
            return False
        job.end()
    return True


def finish_early(numbers: Sequence[int], may_be_late: bool) -> bool:
    """Wait for jobs whose values a kernel needs. False if the kernel is to be queued instead."""
    needed = [job for job in map(_unfinished.get, numbers) if job is not None]
    if may_be_late and _backlog is not None and _backlog.should_queue(needed):
        return False
    thread = threading.get_ident()
    _finishing_early.add(thread)
    try:
        return finish(numbers, blocking=True)
    finally:
        _finishing_early.discard(thread)


def queue_kernel(number: int, name: str, kernel: int) -> None:
    def run(wanted: bool) -> str:
        error = native.end_late_kernel(kernel, wanted).decode(errors="replace")
        return f"{name} failed after the host had run on: {error}" if error else ""

    if _backlog is not None:
        _backlog.add(number, run)


def waits_early(thread: int) -> bool:
    """Whether a thread is waiting where a real GPU would let it run on."""
    return thread in _finishing_early


def forget() -> None:
    _unfinished.clear()
