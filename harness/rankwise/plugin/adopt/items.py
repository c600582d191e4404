"""The nodes of an adopted class. They have the ids that pytest's own would have."""

import importlib
from collections.abc import Iterable

import pytest

from rankwise.backends import GLOO
from rankwise.launch.plan import Plan
from rankwise.launch.settings import DEFAULT_TIMEOUT
from rankwise.plugin.planning import OWN_PLAN
from rankwise.plugin.pytest_internals import TestCaseFunction, UnitTestCase


class AdoptedCase(UnitTestCase):
    """Collects the test methods of an adopted class."""

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        # Now, before the template is forked, so that no rank has to.
        importlib.import_module("rankwise.plugin.adopt.in_rank")
        from rankwise.plugin.adopt.run import AdoptedRun
        from rankwise.plugin.pytest_process.item_run import RUN_CLASS

        for original in super().collect():
            item = AdoptedMethod.from_parent(self, name=original.name)
            item.stash[RUN_CLASS] = AdoptedRun
            # The size and the timeout are filled in when `setUp` asks for ranks: it may set both.
            item.stash[OWN_PLAN] = Plan(0, GLOO, "cpu", DEFAULT_TIMEOUT, check=True, init=False)
            yield item


class AdoptedMethod(TestCaseFunction):
    """Its three phases are a rank's. The pytest process runs those of its base class."""

    def setup(self) -> None:
        """Fixtures and `setUpClass` have run in the pytest process."""

    def runtest(self) -> None:
        __tracebackhide__ = True
        from rankwise.plugin.adopt.in_rank import run_adopted

        run_adopted(self)

    def teardown(self) -> None:
        """The pytest process ends what it has set up."""
