"""Tells from its stack whether the thread that runs the test is waiting for its children."""

import itertools
from multiprocessing.pool import ApplyResult
from types import FrameType
from typing import NamedTuple

from rankwise.backends import LONGEST_SHORT_TIMEOUT
from rankwise.launch.children import internals
from rankwise.rank import frames
from rankwise.rank.idle_threads import WAITING_FILES

_BLOCKING_FILES = (
    *WAITING_FILES,
    "/multiprocessing/pool.py",
    "/multiprocessing/popen_fork.py",
    "/multiprocessing/popen_forkserver.py",
)
# It sleeps between looks at its workers, and starts new ones when they fail.
_ELASTIC_AGENT = "/torch/distributed/elastic/agent/server/api.py"


class Waiting(NamedTuple):
    """A wait that only the children can end: it has no time limit, or a long one."""

    backlog: internals.Backlog | None = None  # if it is for a pool's task
    result: "ApplyResult[object] | None" = None  # if that pool is a `multiprocessing.Pool`
    for_elastic: bool = False


def waiting_of(thread: int) -> Waiting | None:
    stack = frames.of_threads().get(thread, [])
    if any(frame.f_code.co_filename.endswith(_ELASTIC_AGENT) for frame in stack):
        return Waiting(for_elastic=True)
    if not (stack and stack[0].f_code.co_filename.endswith(_BLOCKING_FILES)):
        return None
    own = list(itertools.takewhile(_is_pythons, stack))
    if any(map(_ends_by_itself, own)):
        return None
    for frame in own:
        # `fs` is what `as_completed` and `wait` wait for.
        futures = frame.f_locals.get("fs")
        listed = list(futures) if isinstance(futures, set | list) else []
        for awaited in (frame.f_locals.get("self"), *listed):
            backlog = internals.backlog_behind(awaited)
            if backlog:
                return Waiting(backlog, awaited if isinstance(awaited, ApplyResult) else None)
    in_multiprocessing = any("/multiprocessing/" in frame.f_code.co_filename for frame in own)
    return Waiting() if in_multiprocessing else None


def _is_pythons(frame: FrameType) -> bool:
    return frames.origin(frame.f_code.co_filename) is frames.Origin.PYTHON


def _ends_by_itself(frame: FrameType) -> bool:
    request = internals.request_in(frame)
    if request and not request.blocks:
        return True
    timeout = request.timeout if request else frame.f_locals.get("timeout")
    return isinstance(timeout, int | float) and timeout <= LONGEST_SHORT_TIMEOUT.total_seconds()
