"""Tells whether a test is ready for the collective that it is calling to fail.

An unedited test cannot say `check=False`, yet some leave a rank out of a collective on purpose,
to see the others time out. They show it by catching the error.
"""

import ast
import inspect
import linecache
import tokenize
import unittest
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

from torch.distributed import DistError

from rankwise.launch.guards import guarded_lines
from rankwise.patching import patch
from rankwise.plugin import pytest_internals
from rankwise.rank.frames import Origin, origin, outwards


class Expectations:
    """Follows the blocks in which a rank's test expects an error."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self._announce = announce
        self._open: set[int] = set()  # the blocks that this rank is in, and that expect the error
        # Watched as they run, since `with` may get one from a variable that differs by rank.
        self._watch(type(unittest.TestCase().assertRaises(Exception)), "expected")
        self._watch(*pytest_internals.raises_block())

    def failure_expected(self) -> bool:
        expected = bool(self._open) or _inside_try()
        if expected:
            self._announce()
        return expected

    def _watch(self, block_class: Any, attribute: str) -> None:
        enter, leave = block_class.__enter__, block_class.__exit__

        def entering(block: object) -> object:
            if _takes_a_failed_collective(getattr(block, attribute)):
                self._open.add(id(block))
            return enter(block)

        def leaving(block: object, *exception: object) -> object:
            __tracebackhide__ = True
            self._open.discard(id(block))
            return leave(block, *exception)

        reason = "a collective inside the block is expected to fail"
        patch(block_class, "__enter__", entering, reason=reason)
        patch(block_class, "__exit__", leaving, reason=reason)


def _takes_a_failed_collective(expected: type | tuple[type, ...]) -> bool:
    if isinstance(expected, tuple):
        return not expected or any(map(_takes_a_failed_collective, expected))
    return issubclass(RuntimeError, expected) or issubclass(expected, DistError)


def _inside_try() -> bool:
    for frame in outwards(inspect.currentframe()):
        code = frame.f_code
        if code.co_name == "run_adopted":
            break
        has_handlers = getattr(code, "co_exceptiontable", True)  # Python 3.10 cannot tell
        if not (has_handlers and _is_test_code(code.co_filename)):
            continue
        if frame.f_lineno in _guarded_lines(code):
            return True
    return False


def _is_test_code(file: str) -> bool:
    return origin(file) in (Origin.USER, Origin.LIBRARY) or "/torch/testing/" in file


@cache
def _guarded_lines(code: CodeType) -> frozenset[int]:
    """The lines of a function at which a RuntimeError is caught, and not passed on."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    offset = code.co_firstlineno - 1
    try:
        if code.co_name != "<module>":
            # Only the function is parsed, as each rank of each test does it again.
            lines = inspect.getblock(lines)
        if lines and lines[0][0].isspace():
            lines, offset = ["if True:\n", *lines], offset - 1
        tree = ast.parse("".join(lines))
    except (SyntaxError, tokenize.TokenError):  # a lambda or a comprehension, which has no `try`
        return frozenset()
    return frozenset(line + offset for line in guarded_lines(tree, blocks=["suppress"]))
