"""Reads from an exception's traceback where it began, and whether the code expected it."""

import ast
import dis
import linecache
import traceback
from typing import NamedTuple


class Beginning(NamedTuple):
    """Where an exception began."""

    file: str  # empty if it was never raised
    by_raise: bool  # a `raise` statement made it, and not a failing operation or C++


def beginning_of(error: BaseException) -> Beginning:
    step = error.__traceback__
    if step is None:
        return Beginning("", by_raise=False)
    while step.tb_next:
        step = step.tb_next
    code = step.tb_frame.f_code
    return Beginning(code.co_filename, code.co_code[step.tb_lasti] == dis.opmap["RAISE_VARARGS"])


def was_caught_by_name(first: BaseException, second: BaseException) -> bool:
    """Whether `second` was raised in a clause such as `except KeyError` that had caught `first`.

    Python chains the two in the same way under a `finally`, so only the source can tell.
    """
    caught = first.__traceback__
    if caught is None:
        return False
    steps = traceback.walk_tb(second.__traceback__)
    lines = [line for frame, line in steps if frame is caught.tb_frame]
    try:
        tree = ast.parse("".join(linecache.getlines(caught.tb_frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # the file is not what ran
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and _has_line(node.body, caught.tb_lineno):
            clauses = filter(_names_a_kind, node.handlers)
            if any(_has_line(clause.body, line) for clause in clauses for line in lines):
                return True
    return False


def _names_a_kind(clause: ast.ExceptHandler) -> bool:
    if clause.type is None:
        return False
    return ast.unparse(clause.type) not in ("Exception", "BaseException")


def _has_line(body: list[ast.stmt], line: int | None) -> bool:
    return line in range(body[0].lineno, (body[-1].end_lineno or 0) + 1)
