"""Separates a unittest test from its `tearDown` and clean-ups, which unittest runs in one go.

A rank that has failed or skipped must say so before it tears down. Else a barrier in `tearDown`
meets the calls of ranks that are still in the test, and a mismatch buries the real cause.
"""

import unittest
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from rankwise.patching import patch

__unittest = True  # unittest and pytest leave this module's frames out of tracebacks


def nothing() -> None:
    """Stands in for a part of a test that is not to run."""


@contextmanager
def standing_in(case: unittest.TestCase, parts: Mapping[str, object]) -> Iterator[None]:
    """Replace these methods of one instance, for one run."""
    with ExitStack() as stack:
        for name, part in parts.items():
            change = patch(case, name, part, reason="unittest runs a test's parts in one go")
            stack.callback(change.undo)
        yield


def postpone(case: unittest.TestCase) -> Callable[[], None]:
    """Make the case's next run stop short of tearing down. Returns what runs the rest."""
    clean_up = case.doCleanups
    postponed = False

    def postpone_clean_ups() -> None:
        """Not called sooner, as a test may call `doCleanups` itself."""
        nonlocal postponed
        postponed = True
        patch(case, "doCleanups", nothing, reason="the clean-ups run after the rank has reported")

    def run_once(result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        replacement.undo()
        set_up, tear_down = case.setUp, case.tearDown

        def set_up_or_postpone() -> None:
            try:
                set_up()
            except BaseException:
                postpone_clean_ups()
                raise

        def postpone_tear_down() -> None:
            case.addCleanup(tear_down)  # the last that is added runs first
            postpone_clean_ups()

        # `doCleanups` is named so that it is restored.
        parts = {
            "setUp": set_up_or_postpone,
            "tearDown": postpone_tear_down,
            "doCleanups": clean_up,
        }
        with standing_in(case, parts):
            return case.run(result)

    def run_the_rest() -> None:
        if not postponed:
            return
        errors = _Errors()
        done = dict.fromkeys(("setUp", method_name(case), "tearDown"), nothing)
        with standing_in(case, {**done, "doCleanups": clean_up}):
            unittest.TestCase.run(case, errors)
        if errors.raised:
            raise errors.raised[0]

    replacement = patch(case, "run", run_once, reason="a rank reports before it tears down")
    return run_the_rest


def method_name(case: unittest.TestCase) -> str:
    """unittest documents no way to ask, and `id` may be overridden."""
    return case._testMethodName


class _Errors(unittest.TestResult):
    """Keeps the exceptions of a run, to be raised again."""

    def __init__(self) -> None:
        super().__init__()
        self.raised: list[BaseException] = []

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.raised.append(err[1])

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.addError(test, err)
