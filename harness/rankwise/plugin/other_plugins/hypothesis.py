"""Hypothesis's `@given` on a ranked test: every rank runs the same examples, in step.

So nothing may depend on one rank's luck: its clock, a database, or whether its example failed.
"""

import functools
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

from rankwise.patching import patch
from rankwise.plugin.planning import OWN_PLAN, plan_of
from rankwise.rank.context import this_rank
from rankwise.support import relying_on

# Hypothesis has no public way to read a test's settings or seed, or to replace its settings.
_SETTINGS = "_hypothesis_internal_use_settings"
_SEED = "_hypothesis_internal_use_seed"


def _is_given(item: pytest.Item) -> bool:
    """Only of an item with ranks of its own. An adopted test runs as it did under torch."""
    if "hypothesis" not in sys.modules or not isinstance(item, pytest.Function):
        return False
    if plan_of(item) is None or OWN_PLAN in item.stash:
        return False
    return getattr(item.obj, "is_hypothesis_test", False) and hasattr(item.obj, "hypothesis")


def _below_decorators(function: Any) -> Any:
    """What `@given` made. A decorator above it has only copies of its attributes."""
    while hasattr(getattr(function, "__wrapped__", None), "hypothesis"):
        function = function.__wrapped__
    return function


class HideFromHypothesis:
    """A pytest plugin for the pytest process, where Hypothesis would set up the test's fixtures."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Function) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not _is_given(item):
            return (yield)
        test, item.obj = item.obj, lambda: None
        try:
            return (yield)
        finally:
            item.obj = test


class SameExamples:
    """A pytest plugin in the rank. Thread ranks share a test's function, and so its changes."""

    def __init__(self) -> None:
        self._needs_seed: dict[object, bool] = {}  # of each function that has been prepared
        self._failures: dict[int, BaseException] = {}  # by rank

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Function) -> None:
        if not _is_given(item):
            return
        rank = this_rank("@given")
        self._failures.pop(rank.number, None)
        test = _below_decorators(item.function)
        with relying_on("hypothesis", "@given on a ranked test"):
            if test not in self._needs_seed:
                self._needs_seed[test] = not _has_seed(test, item.config)
                _keep_in_step(test)
                test.hypothesis.inner_test = self._failing_once(test.hypothesis.inner_test)
            if self._needs_seed[test]:
                sys.modules["hypothesis"].seed(rank.seed)(test)

    def _failing_once(self, body: Callable[..., object]) -> Callable[..., object]:
        """Hypothesis runs a failing example again. Its calls would meet the others' next one."""
        rejected = sys.modules["hypothesis"].errors.UnsatisfiedAssumption

        @functools.wraps(body)
        def example(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            rank = this_rank("@given").number
            if rank in self._failures:
                raise self._failures[rank]
            try:
                return body(*args, **kwargs)
            except rejected:
                raise
            except (Exception, pytest.fail.Exception) as error:
                self._failures[rank] = error
                raise

        return example


def _has_seed(test: Any, config: pytest.Config) -> bool:
    given = getattr(test, _SEED), config.getoption("hypothesis_seed", None)
    return given != (None, None) or getattr(test, _SETTINGS).derandomize


def _keep_in_step(test: Any) -> None:
    hypothesis = sys.modules["hypothesis"]
    own = getattr(test, _SETTINGS)
    phases, checks = hypothesis.Phase, hypothesis.HealthCheck
    settings = hypothesis.settings(
        own,
        database=None,
        deadline=None,
        phases=[phase for phase in own.phases if phase in (phases.explicit, phases.generate)],
        report_multiple_bugs=False,
        suppress_health_check={*own.suppress_health_check, checks.too_slow},
    )
    patch(test, _SETTINGS, settings, reason="every rank must run the same examples")
