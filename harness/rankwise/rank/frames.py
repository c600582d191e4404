"""Tells the user's frames from torch's and ours, and turns them into lines for a report.

`test_canaries.py` fails when a library moves a file or a function that is named here.
"""

import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache, lru_cache
from types import CodeType, FrameType

from rankwise.rank.collector import collector_paused
from rankwise.verdict.events import SourceLine, Stack

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = os.path.dirname(sysconfig.__file__).removesuffix(f"{os.sep}sysconfig") + os.sep
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_START = os.getcwd() + os.sep
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

Place = tuple[str, int, str]  # file, line, function
Step = tuple[CodeType, int, int | None]  # where a frame stood: code, instruction, line


class Origin(Enum):
    """Whose code a file holds."""

    ENTRY = auto()  # what calls the test: nothing further out is of interest
    OURS = auto()
    C10D = auto()  # torch.distributed's own functions
    TORCH = auto()
    PYTHON = auto()
    LIBRARY = auto()
    USER = auto()


@cache
def origin(file: str) -> Origin:
    if file.startswith(_OURS):
        inside = file.removeprefix(_OURS)
        calls_tests = inside.startswith(("plugin/", "launch/")) or inside == "rank/process.py"
        return Origin.ENTRY if calls_tests else Origin.OURS
    if file.endswith(("/distributed/distributed_c10d.py", "/distributed/c10d_logger.py")):
        return Origin.C10D
    if _INSTALLED.match(file):
        package = _INSTALLED.sub("", file).partition("/")[0]
        if package in ("_pytest", "pluggy"):
            return Origin.ENTRY
        return Origin.TORCH if package == "torch" else Origin.LIBRARY
    if file.startswith((_STDLIB, "<frozen", "<eval_with_key", "<string>")):
        return Origin.PYTHON
    return Origin.TORCH if "/torch/" in file and _in_torch_checkout(file) else Origin.USER


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def _in_torch_checkout(file: str) -> bool:
    return os.path.exists(file.rpartition("/torch/")[0] + "/torch/_ops.py")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def of_threads() -> dict[int, list[FrameType]]:
    """Each thread's frames, innermost first.

    Python 3.11 makes a frame's object on demand, which may start a collection. A finaliser can then
    let the other thread return from that frame, and the walk would read freed memory.
    """
    with collector_paused():
        return {thread: list(outwards(frame)) for thread, frame in sys._current_frames().items()}


def snapshot() -> dict[int, list[Step]]:
    """Each thread's stack, innermost first. A frame that was kept would keep its tensors alive."""
    return {
        thread: [(frame.f_code, frame.f_lasti, frame.f_lineno) for frame in stack]
        for thread, stack in of_threads().items()
    }


def stack_in(steps: Iterable[Step]) -> Stack:
    return stack_of((code.co_filename, line or 0, code.co_name) for code, _, line in steps)


def place_of(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def find_site(caller: FrameType | None) -> tuple[Place, bool]:
    """The user's line behind a call, and whether that line called torch.distributed itself.

    Without a line of the user's, it is that of the library that called into torch. Without a
    `caller`, the search starts here.
    """
    caller = caller or sys._getframe(1)
    kind = origin(caller.f_code.co_filename)
    while kind is Origin.OURS and caller.f_back:
        caller = caller.f_back
        kind = origin(caller.f_code.co_filename)
    direct = kind is Origin.C10D
    frame, library = caller, None
    while kind is not Origin.USER:
        if kind is Origin.LIBRARY:
            library = library or frame
        elif kind is Origin.TORCH and library is None:
            direct = False
        outer = frame.f_back
        if outer is None or kind is Origin.ENTRY:
            return place_of(library or caller), direct
        frame = outer
        kind = origin(frame.f_code.co_filename)
    return place_of(frame), direct


@lru_cache(maxsize=4096)
def line_at(place: Place) -> SourceLine:
    file, number, function = place
    path = _INSTALLED.sub("", file).removeprefix(_START).removeprefix(_STDLIB)
    return SourceLine(path, number, function, linecache.getline(file, number).strip())


def stack_of(places: Iterable[Place]) -> Stack:
    """The test's part of a stack that is given innermost first."""
    lines: list[SourceLine] = []
    for place in places:
        kind = origin(place[0])
        if kind is Origin.ENTRY and (lines or place[0].startswith(_OURS)):
            break
        if kind not in (Origin.OURS, Origin.ENTRY):
            lines.append(line_at(place))
    return tuple(reversed(lines))


def stack_in_dump(dump: str) -> Stack:
    """The stack of the thread at fault, from what faulthandler last wrote."""
    best: list[Place] = []
    best_score = (False, False)
    for block in re.split(r"\n(?=Thread 0x|Current thread|Stack \()", "\n" + dump):
        places = [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(block)]
        origins = [origin(file) for file, _, _ in places]
        if Origin.USER not in origins and Origin.LIBRARY not in origins:
            continue
        score = (origins[0] is not Origin.OURS, block.startswith("Current"))
        if score >= best_score:  # the main thread is dumped last, and wins a tie
            best = places
            best_score = score
    return stack_of(best)


def describe(error: BaseException) -> tuple[str, str]:
    """An exception in brief, and with its traceback less the frames that called the test."""
    details = traceback.TracebackException.from_exception(error)
    frames = details.stack
    while len(frames) > 1 and origin(frames[0].filename) in (Origin.ENTRY, Origin.PYTHON):
        del frames[0]
    brief = f"{type(error).__name__}: {details}".removesuffix(": ")
    return brief, "".join(details.format()).rstrip()
