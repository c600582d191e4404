"""Arms each child that this process starts, and remembers what its launcher knows of it."""

import os
import weakref
from collections.abc import Callable
from multiprocessing.pool import Pool
from multiprocessing.process import BaseProcess
from typing import Any

from rankwise.launch.children import arming, internals
from rankwise.patching import Patch, patch
from rankwise.rank.child_messages import Terms


class Family:
    """The children of this process, by pid. It keeps none of their objects alive."""

    def __init__(self, open_watcher: Callable[[], Terms]) -> None:
        """`open_watcher` is called before each child starts."""
        self.exit_codes: dict[int, int] = {}  # those that a launcher has looked at
        self._task_queues: dict[int, weakref.ref[object]] = {}  # of the workers of pools
        self.stopped: set[int] = set()  # by `terminate` or `kill`
        self.dismissed: set[int] = set()  # the workers of pools that were ended with no task left
        self._started: set[int] = set()
        self._passive: set[int] = set()  # they do only what they are asked to
        own_pid, start = os.getpid(), BaseProcess.start
        exit_code_of: Any = vars(BaseProcess)["exitcode"].fget

        def arm_and_start(process: BaseProcess) -> None:
            __tracebackhide__ = True
            if os.getpid() != own_pid:
                start(process)
                return
            arming.arm(process, open_watcher())
            queue = internals.task_queue_of(process)
            passive = internals.acts_only_on_request(process)
            start(process)
            self._note_start(process.pid or 0, queue, passive)

        def note_exit_code(process: BaseProcess) -> int | None:
            code: int | None = exit_code_of(process)
            if code is not None:
                self.exit_codes[process.pid or 0] = code
            return code

        reason = "a test that looks at a rank's exit code may expect it to fail"
        self._patches = [
            patch(BaseProcess, "start", arm_and_start, reason="a child may become a rank"),
            patch(BaseProcess, "exitcode", property(note_exit_code), reason=reason),
            _before(BaseProcess, "terminate", lambda process: self.stopped.add(process.pid)),
            _before(BaseProcess, "kill", lambda process: self.stopped.add(process.pid)),
            _before(Pool, "terminate", self._note_dismissal),
        ]

    @property
    def left_to_end(self) -> set[int]:
        return self._started - self.stopped

    def able_to_act(self) -> set[int]:
        """The live children, less managers and the workers of pools that have no task."""
        queues = internals.queues_without_backlog()
        resting = {
            pid
            for pid in self._passive.copy()
            if not self.is_worker(pid) or any(self.works_for(pid, queue) for queue in queues)
        }
        return internals.live_children() - resting

    def is_worker(self, pid: int) -> bool:
        return pid in self._task_queues

    def works_for(self, pid: int, task_queue: object) -> bool:
        own = self._task_queues.get(pid)
        return own is not None and task_queue is not None and own() is task_queue

    def close(self) -> None:
        for each in self._patches:
            each.undo()

    def _note_dismissal(self, pool: Pool) -> None:
        self.dismissed.update(internals.idle_workers_of(pool))

    def _note_start(self, pid: int, queue: "weakref.ref[object] | None", passive: bool) -> None:
        self._started.add(pid)
        self._passive.discard(pid)
        self.stopped.discard(pid)
        self.dismissed.discard(pid)
        self.exit_codes.pop(pid, None)
        self._task_queues.pop(pid, None)
        if queue:
            self._task_queues[pid] = queue
        if passive:
            self._passive.add(pid)


def _before(owner: type, name: str, note: Callable[[Any], None]) -> Patch:
    end = getattr(owner, name)

    def note_and_end(self: object) -> None:
        note(self)
        end(self)

    return patch(owner, name, note_and_end, reason="a rank that its launcher ends has not crashed")
