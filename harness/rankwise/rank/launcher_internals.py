"""The private names of the launchers that keep a child between tasks, or after its last one.

Nothing is imported: a launcher is loaded if it started this child.
"""

import sys
import unittest
from collections.abc import Callable, Sequence
from typing import Any

from rankwise.patching import patch
from rankwise.rank.frames import Step
from rankwise.rank.idle_threads import WAITING_FILES

# A child that waits in one of these runs nothing more until its caller says so.
LOOPS = {
    "multiprocessing/pool.py": "worker",
    "concurrent/futures/process.py": "_process_worker",
    "torch/distributed/elastic/multiprocessing/api.py": "_wrap",
    "torch/testing/_internal/common_distributed.py": "_worker_loop",
}
# A pool makes one of these for each exception of a task.
_CARRIERS = {
    "multiprocessing.pool": "ExceptionWithTraceback",
    "concurrent.futures.process": "_ExceptionWithTraceback",
}
_REASON = "the launcher keeps a task's exception to itself until every rank has returned"

Note = Callable[[BaseException], None]


def is_idle(steps: Sequence[Step]) -> bool:
    """Whether a main thread, given by its stack from the inside out, waits in a launcher's loop."""
    for depth, (code, _, _) in enumerate(steps):
        file = code.co_filename
        if not file.endswith(WAITING_FILES):
            loops = (name for ending, name in LOOPS.items() if file.endswith(ending))
            return depth > 0 and code.co_name in loops
    return False


def follow_task_errors(note: Note) -> None:
    for module, name in _CARRIERS.items():
        carrier = getattr(sys.modules.get(module), name, None)
        if carrier:
            _follow_carrier(carrier, note)
    torchs_tests = sys.modules.get("torch.testing._internal.common_distributed")
    continuous = getattr(torchs_tests, "MultiProcContinuousTest", None)
    if hasattr(continuous, "_run_test_given_id"):
        _follow_continuous_test(continuous, note)


def _follow_carrier(carrier: Any, note: Note) -> None:
    make = carrier.__init__

    def note_and_make(self: object, error: BaseException, traceback: object) -> None:
        note(error)
        make(self, error, traceback)

    patch(carrier, "__init__", note_and_make, reason=_REASON)


def _follow_continuous_test(base: Any, note: Note) -> None:
    run = base._run_test_given_id.__func__

    def run_and_note(cls: type, /, *args: object, **kwargs: object) -> None:
        try:
            run(cls, *args, **kwargs)
        except Exception as error:
            if not isinstance(error, unittest.SkipTest):
                note(error)
            raise

    patch(base, "_run_test_given_id", classmethod(run_and_note), reason=_REASON)
