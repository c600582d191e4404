"""Tells whether a test is ready for the collective that it is calling to fail.

An unedited test cannot say `check=False`, yet some leave a rank out of a collective on purpose,
to see the others time out. They show it by catching the error.
"""

import ast
import inspect
import linecache
import tokenize
import unittest
from collections.abc import Callable, Iterable
from functools import cache
from types import CodeType
from typing import Any

from torch.distributed import DistError

from rankwise.patching import patch
from rankwise.plugin import pytest_internals
from rankwise.rank.frames import Origin, origin, outwards

_CATCH_ALL = ("RuntimeError", "Exception", "BaseException")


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
    guarded: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try | ast.With) and _swallows_the_error(node):
            first, last = node.body[0].lineno, node.body[-1].end_lineno or 0
            guarded.update(range(first + offset, last + offset + 1))
    return frozenset(guarded)


def _swallows_the_error(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        managers = [item.context_expr for item in node.items]
        calls = [each for each in managers if isinstance(each, ast.Call)]
        return any(_last_name(c.func) == "suppress" and _names_the_error(c.args) for c in calls)
    for handler in node.handlers:
        if handler.type is None or _names_the_error([handler.type]):
            return not _gives_up(handler.body[-1])
    return False


def _names_the_error(classes: Iterable[ast.expr]) -> bool:
    names = (_last_name(node) for each in classes for node in ast.walk(each))
    return any(name in _CATCH_ALL or name.startswith("Dist") for name in names)


def _gives_up(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _last_name(statement.value.func) in ("fail", "exit")
    return isinstance(statement, ast.Raise)


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
