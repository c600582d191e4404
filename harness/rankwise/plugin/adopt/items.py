"""The nodes of an adopted class. They have the ids that pytest's own would have."""

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pytest

from rankwise.backends import GLOO
from rankwise.launch.settings import DEFAULT_TIMEOUT
from rankwise.plugin.collection import Plan
from rankwise.plugin.pytest_internals import TestCaseFunction, UnitTestCase

if TYPE_CHECKING:
    from rankwise.plugin.pytest_process.ranked_run import RankedRun


class AdoptedCase(UnitTestCase):
    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        # Now, before the template is forked, so that no rank has to.
        importlib.import_module("rankwise.plugin.adopt.in_rank")
        return [AdoptedMethod.from_parent(self, name=item.name) for item in super().collect()]


class AdoptedMethod(TestCaseFunction):
    """Its three phases are a rank's. The pytest process runs those of its base class."""

    # The size and the timeout are filled in when `setUp` asks for ranks, as it may set both.
    rank_plan = Plan(0, GLOO, "cpu", DEFAULT_TIMEOUT, check=True, grouped=False)
    notice: str | None = None

    def rank_run(self, *arguments: Any) -> "RankedRun":
        from rankwise.plugin.adopt.run import AdoptedRun

        return AdoptedRun(*arguments)

    def setup(self) -> None:
        """Fixtures and `setUpClass` have run in the pytest process."""

    def runtest(self) -> None:
        __tracebackhide__ = True
        from rankwise.plugin.adopt.in_rank import run_adopted

        run_adopted(self)

    def teardown(self) -> None:
        """The pytest process ends what it has set up."""
