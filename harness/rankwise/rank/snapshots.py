"""Under EXPECTTEST_ACCEPT, notes each expecttest snapshot instead of rewriting its file.

expecttest edits at once, and by line number. Several ranks, sizes or workers would edit one file
together, each from stale numbers, so one process makes all the edits at the end.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import expecttest

from rankwise.patching import patch
from rankwise.rank import context


class Snapshot(NamedTuple):
    """One call to expecttest: where it is, the text that it has, and the text that it got."""

    file: str
    line: int
    expected: str
    actual: str


def defer_accepting(outside_ranks: Callable[[Snapshot], None] | None = None) -> Callable[[], None]:
    """Ranks remark their snapshots to the supervisor. Returns a function that undoes this."""
    original = expecttest.assert_expected_inline

    def assert_expected_inline(actual: str, expect: str, skip: int = 0, **options: Any) -> None:
        __tracebackhide__ = True
        note = context.running.remark if context.running else outside_ranks
        if note is None or not os.getenv("EXPECTTEST_ACCEPT"):
            original(actual, expect, skip + 1, **options)
            return
        if not isinstance(actual, str):
            raise TypeError(f"a snapshot is text, not {type(actual).__name__}. Pass str(value).")
        filters = options.get("expect_filters")
        if filters:
            actual = expecttest.replace_many(filters, actual)
        frame = sys._getframe(skip + 1)
        at = options.get("pos") or expecttest.PositionInfo(frame.f_code.co_filename, frame.f_lineno)
        note(Snapshot(os.path.abspath(at.filename), at.lineno, expect, actual))

    reason = "it rewrites the file at once"
    return patch(expecttest, "assert_expected_inline", assert_expected_inline, reason=reason).undo
