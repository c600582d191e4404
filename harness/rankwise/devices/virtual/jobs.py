"""Work on a stream whose values arrive later, as a collective's do.

A kernel computes its values as it is launched, and only its place in the order is noted. A job is
launched without blocking the host, and is waited for when something ordered after it needs it to be
over: a synchronisation, or a kernel that uses its bytes.
"""

import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
    job = Job(next(_numbers), wait, poll)
    _unfinished[job.number] = job
    tensors = [*writes, *reads]
    addresses = (ctypes.c_void_p * len(tensors))(*map(internals.address_of, tensors))
    place = stream.device_index, stream.stream_id
    if not native.start_job(
        job.number, name.encode(), *place, addresses, len(tensors), len(writes)
    ):
        raise RuntimeError(f"the report of a race with {name} was interrupted")
    return job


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


def finish_early(numbers: Sequence[int]) -> None:
    """Wait for jobs whose values a kernel needs. A real GPU would queue it, and not the host."""
    thread = threading.get_ident()
    _finishing_early.add(thread)
    try:
        finish(numbers, blocking=True)
    finally:
        _finishing_early.discard(thread)


def waits_early(thread: int) -> bool:
    """Whether a thread is waiting where a real GPU would let it run on."""
    return thread in _finishing_early


def forget() -> None:
    _unfinished.clear()
