"""Points to `rankwise.unchecked()` where a test seems to want the fault that it was failed for."""

import ast
import linecache
from dataclasses import replace

from rankwise.launch.guards import guarded_lines
from rankwise.verdict.text import paragraphs
from rankwise.verdict.verdicts import Verdict

_ADVICE = (
    "  The test catches an exception here. If it means a call to fail, make that call inside\n"
    "  `with rankwise.unchecked():`."
)
_CATCHING_BLOCKS = ("raises", "assertRaises", "assertRaisesRegex", "suppress")


def with_advice(verdict: Verdict) -> Verdict:
    guarded = {path: _guarded_lines(path) for path in {line.path for line in verdict.lines}}
    if verdict.after_timeout or any(line.number in guarded[line.path] for line in verdict.lines):
        return replace(verdict, body=paragraphs(verdict.body, _ADVICE))
    return verdict


def _guarded_lines(path: str) -> set[int]:
    if path.startswith("torch/"):  # huge, and not the test's
        return set()
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return set()
    return guarded_lines(tree, _CATCHING_BLOCKS)
