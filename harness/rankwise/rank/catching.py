"""Tells an exception that the code expected from one that was only passing through."""

import ast
import linecache
import traceback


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
