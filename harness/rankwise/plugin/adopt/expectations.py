"""Tells whether a test is ready for the collective that it is calling to fail.

An unedited test cannot say `check=False`, yet some leave a rank out of a collective on purpose,
to see the others time out. They show it by catching the error.
"""

import ast
import inspect
import linecache
import unittest
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType
from typing import Any

import pytest
from torch.distributed import DistError

from rankwise.rank.frames import Origin, origin, outwards

_CATCH_ALL = ("RuntimeError", "Exception", "BaseException")


class Expectations:
    def __init__(self, announce: Callable[[], None]) -> None:
        self._announce = announce
        self._open: set[int] = set()  # the blocks that this rank is in, and that expect the error
        # Watched as they run, since `with` may get one from a variable that differs by rank.
        self._watch(type(unittest.TestCase().assertRaises(Exception)), "expected")
        self._watch(pytest.RaisesExc, "expected_exceptions")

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

        block_class.__enter__, block_class.__exit__ = entering, leaving


def _takes_a_failed_collective(expected: type | tuple[type, ...]) -> bool:
    if isinstance(expected, tuple):
        return not expected or any(map(_takes_a_failed_collective, expected))
    return issubclass(RuntimeError, expected) or issubclass(expected, DistError)


def _inside_try() -> bool:
    for frame in outwards(inspect.currentframe()):
        code = frame.f_code
        if code.co_exceptiontable and _is_test_code(code.co_filename):
            if frame.f_lineno in _guarded_lines(code):
                return True
        elif code.co_name == "run_adopted":
            break
    return False


def _is_test_code(file: str) -> bool:
    return origin(file) in (Origin.USER, Origin.LIBRARY) or "/torch/testing/" in file


@cache
def _guarded_lines(code: CodeType) -> frozenset[int]:
    """The lines of a function at which a RuntimeError is caught, and not passed on."""
    first = code.co_firstlineno
    last = max((end for _, end, _, _ in code.co_positions() if end), default=first)
    # Only the function is parsed, as each rank of each test does it again.
    source = "".join(linecache.getlines(code.co_filename)[first - 1 : last])
    indented = source[:1].isspace()
    try:
        tree = ast.parse("if True:\n" * indented + source)
    except SyntaxError:
        return frozenset()
    offset = first - 1 - indented
    return frozenset(
        line + offset
        for body in _guarded_bodies(tree)
        for line in range(body[0].lineno, (body[-1].end_lineno or 0) + 1)
    )


def _guarded_bodies(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            catching = (h for h in node.handlers if h.type is None or _names_the_error([h.type]))
            if (handler := next(catching, None)) and not _gives_up(handler.body[-1]):
                yield node.body
        elif isinstance(node, ast.With):
            calls = (i.context_expr for i in node.items if isinstance(i.context_expr, ast.Call))
            if any(_last_name(c.func) == "suppress" and _names_the_error(c.args) for c in calls):
                yield node.body


def _names_the_error(classes: Iterable[ast.expr]) -> bool:
    names = (_last_name(node) for each in classes for node in ast.walk(each))
    return any(name in _CATCH_ALL or name.startswith("Dist") for name in names)


def _gives_up(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _last_name(statement.value.func) in ("fail", "exit")
    return isinstance(statement, ast.Raise)


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
