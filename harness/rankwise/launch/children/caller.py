"""Tells from its stack whether the thread that runs the test is waiting for its children."""

import sys
from multiprocessing.pool import ApplyResult
from types import FrameType
from typing import NamedTuple

from rankwise.backends import LONGEST_SHORT_TIMEOUT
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

    result: "ApplyResult[object] | None" = None  # if it is for a pool's
    sees_deaths: bool = False  # the launcher acts by itself when a child has died


def waiting_of(thread: int) -> Waiting | None:
    stack = list(frames.outwards(sys._current_frames().get(thread)))
    if any(frame.f_code.co_filename.endswith(_ELASTIC_AGENT) for frame in stack):
        return Waiting(sees_deaths=True)
    if not (stack and stack[0].f_code.co_filename.endswith(_BLOCKING_FILES)):
        return None
    in_multiprocessing, in_futures, result = False, False, None
    for frame in stack:
        file = frame.f_code.co_filename
        if frames.origin(file) is not frames.Origin.PYTHON:
            break
        if _has_short_timeout(frame):
            return None
        in_multiprocessing |= "/multiprocessing/" in file
        in_futures |= "/concurrent/futures/" in file
        owner = frame.f_locals.get("self")
        if isinstance(owner, ApplyResult):
            result = owner
    return Waiting(result, in_futures) if in_multiprocessing or in_futures else None


def _has_short_timeout(frame: FrameType) -> bool:
    timeout = frame.f_locals.get("timeout")
    return isinstance(timeout, int | float) and timeout <= LONGEST_SHORT_TIMEOUT.total_seconds()
