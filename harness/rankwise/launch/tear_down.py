"""Parts a unittest test from its `tearDown` and clean-ups, which unittest runs in one go.

A rank that has failed or skipped must say so before it tears down. Else a barrier in `tearDown`
meets the calls of ranks that are still in the test, and a mismatch buries the real cause.
"""

import unittest
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

__unittest = True  # unittest and pytest leave this module's frames out of tracebacks


def nothing() -> None:
    """Stands in for a part of a test that is not to run."""


@contextmanager
def standing_in(case: unittest.TestCase, parts: Mapping[str, object]) -> Iterator[None]:
    own = {name: vars(case)[name] for name in parts if name in vars(case)}
    vars(case).update(parts)
    try:
        yield
    finally:
        for name in parts:
            vars(case).pop(name, None)
        vars(case).update(own)


def postpone(case: unittest.TestCase) -> Callable[[], None]:
    """Make the case's next run stop short of tearing down. Returns what runs the rest."""
    started, clean_up = False, case.doCleanups

    def run(result: Any = None) -> Any:
        del case.run
        set_up, tear_down = case.setUp, case.tearDown

        # Not sooner: a test may call `doCleanups` itself.
        def keep_clean_ups() -> None:
            nonlocal started
            started, vars(case)["doCleanups"] = True, nothing

        def set_up_or_keep() -> None:
            try:
                set_up()
            except BaseException:
                keep_clean_ups()
                raise

        def keep_tear_down() -> None:
            case.addCleanup(tear_down)  # the last that is added runs first
            keep_clean_ups()

        parts = {"setUp": set_up_or_keep, "tearDown": keep_tear_down, "doCleanups": clean_up}
        with standing_in(case, parts):
            return case.run(result)

    def run_the_rest() -> None:
        if not started:
            return
        errors, name = _Errors(), case._testMethodName
        skipped = dict.fromkeys(("setUp", name, "tearDown"), nothing)
        with standing_in(case, {**skipped, "doCleanups": clean_up}):
            unittest.TestCase.run(case, errors)
        if errors.raised:
            raise errors.raised[0]

    vars(case)["run"] = run
    return run_the_rest


class _Errors(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        self.raised: list[BaseException] = []

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.raised.append(err[1])

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.addError(test, err)
