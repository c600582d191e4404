"""Finds the lines of a test that are ready for a collective to raise."""

import ast
from collections.abc import Collection, Iterable

_CATCH_ALL = ("RuntimeError", "Exception", "BaseException")


def guarded_lines(tree: ast.AST, blocks: Collection[str]) -> set[int]:
    """Where a RuntimeError is caught and not passed on: by `try`, or by one of these `blocks`."""
    guarded: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try | ast.With) and _swallows_the_error(node, blocks):
            guarded.update(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return guarded


def _swallows_the_error(node: ast.Try | ast.With, blocks: Collection[str]) -> bool:
    if isinstance(node, ast.With):
        managers = [item.context_expr for item in node.items]
        calls = [each for each in managers if isinstance(each, ast.Call)]
        return any(_last_name(c.func) in blocks and _names_the_error(c.args) for c in calls)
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
