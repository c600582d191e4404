"""The nodes of a `RankTestCase`, and under `--rank-all`, of any unittest class.

`pytest_generate_tests` is not called for those.
"""

from collections.abc import Iterable

import pytest

from rankwise.launch.plan import Plan
from rankwise.launch.settings import SettingError
from rankwise.launch.tear_down import postpone
from rankwise.launch.testcase import RankTestCase, request_of
from rankwise.plugin import every_test, pytest_internals
from rankwise.plugin.planning import PARAMETER, plans_in_session
from rankwise.support import Unsupported, relying_on


class RankedMethod(pytest_internals.ParametrisedMethod):
    """One test method at one size, on one backend."""

    def runtest(self) -> None:
        __tracebackhide__ = True
        self.addfinalizer(postpone(self.instance))
        super().runtest()


class RankedCase(pytest_internals.UnitTestCase):
    """Collects each test method once for each of the class's plans."""

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        methods = [item.name for item in super().collect()]
        if not methods:
            return []
        try:
            if issubclass(self.obj, RankTestCase):
                request = request_of(self.obj)
            else:
                request = every_test.request_for_unmarked(self.config)
            return [
                self._item(method, plan)
                for method in methods
                for plan in plans_in_session(request, self, f"{self.nodeid}::{method}")
            ]
        except (SettingError, Unsupported) as error:
            raise self.CollectError(f"{self.name}: {error}") from None

    def _item(self, method: str, plan: Plan) -> pytest.Item:
        with relying_on("pytest", "RankTestCase"):
            callspec = pytest_internals.call_spec(PARAMETER, plan, plan.id)
        item = RankedMethod.from_parent(
            self, name=f"{method}[{plan.id}]", originalname=method, callspec=callspec
        )
        item.add_marker(pytest.mark.ranks(plan.size))  # so that `-m ranks` selects it
        return item
