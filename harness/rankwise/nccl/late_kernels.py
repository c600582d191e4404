"""Queues a kernel whose arguments a call has yet to bring, so that the host runs on as on a GPU.

The host first waits a moment. That is nearly always enough, and a queued kernel runs twice.
"""

from collections.abc import Callable, Sequence

import torch.distributed as dist

from rankwise.devices import virtual
from rankwise.nccl.communicator import Communicator, Runner, Task
from rankwise.nccl.network import Network
from rankwise.nccl.streams import MOST_QUEUED, place, tasks_of

__tracebackhide__ = True

_PATIENCE_SECONDS = 0.5


class _Kernel(Runner):
    """Whichever thread ends the last task that it is behind runs it."""

    def __init__(self, network: Network, run: Callable[[bool], str]) -> None:
        self._network, self._run = network, run
        self._wake = network.waker()
        self.task = Task(self, (), ())
        self.failed: Communicator | None = None  # the one that never brought its arguments
        self._error = ""

    def run_tasks(self) -> None:
        task = self.task
        if task.done or not self.may_start(task):
            return
        self.failed = next(filter(None, map(_failed_communicator, task.after)), None)
        self._error = self._run(self.failed is None)
        self.end(task)
        self._wake()

    def wait(self) -> None:
        self._network.block(lambda: self.task.done, None)
        self.poll()

    def poll(self) -> bool:
        if not self.task.done:
            return False
        if self.failed and not self.failed.is_known_to_host:
            self.failed.is_known_to_host = True
            raise dist.DistBackendError(self.failed.error)
        error, self._error = self._error, ""
        if error:
            raise RuntimeError(error)
        return True


def _failed_communicator(task: Task) -> Communicator | None:
    runner = task.runner
    if isinstance(runner, _Kernel):
        return runner.failed
    return runner if isinstance(runner, Communicator) and task.error else None


class Backlog:
    """A `virtual.Backlog`. `network` gives the one that this process's ranks use."""

    def __init__(self, network: Callable[[], Network]) -> None:
        self._network = network

    def should_queue(self, needed: Sequence[virtual.Job]) -> bool:
        unfinished = [task for task in tasks_of(needed) if not task.done]
        if not unfinished or len(unfinished) >= MOST_QUEUED:
            return False
        if not any(task.is_overdue for task in unfinished):
            self._network().block(lambda: all(task.done for task in unfinished), _PATIENCE_SECONDS)
        for task in unfinished:
            task.is_overdue = True
        return not all(task.done for task in unfinished)

    def add(self, number: int, run: Callable[[bool], str]) -> None:
        network = self._network()
        kernel = _Kernel(network, run)
        place(kernel.task, virtual.track(number, kernel.wait, kernel.poll))
        with network.lock:
            kernel.advance()
