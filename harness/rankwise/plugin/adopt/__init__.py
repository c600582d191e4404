"""`--rank-adopt`: gives our speed and our verdicts to tests that start their own ranks.

This package is a pytest plugin. A launcher that is built on `multiprocessing` stays in charge, and
its processes are watched: see `children`.

torch's `MultiProcessTestCase` has its launcher replaced, as that overlooks failures. Its fixtures,
`setUp` and `tearDown` run in the pytest process, and only `_run` in our ranks: see `run`, and
`in_rank` for the other side.
"""

from collections.abc import Generator

import pytest

from rankwise.plugin import options
from rankwise.plugin.adopt import eligibility
from rankwise.plugin.adopt.children import Children
from rankwise.plugin.adopt.items import AdoptedCase, AdoptedMethod
from rankwise.plugin.adopt.tally import Tally
from rankwise.plugin.pytest_internals import UnitTestCase
from rankwise.plugin.pytest_process import summary

_LEFT_ALONE = pytest.StashKey[dict[type, str]]()  # why each class was not adopted
_NOTICE = pytest.StashKey[str]()
_MOST_NAMES = 3


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_LEFT_ALONE] = {}
    config.pluginmanager.register(Tally(), "rankwise-tally")
    if not config.pluginmanager.has_plugin("rankwise-clean"):  # that becomes one of our own ranks
        config.pluginmanager.register(Children(config), "rankwise-children")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Generator[None, object, object]:
    node = yield
    if not (isinstance(node, UnitTestCase) and isinstance(obj, type)):
        return node
    if not eligibility.is_distributed(obj):
        return node
    why_not = eligibility.why_not_adoptable(obj)
    if collector.config.stash[options.KEY].attach:
        why_not = "--rank-attach is on"
    elif type(node) is not UnitTestCase:
        why_not = "collected by another plugin"
    if not why_not:
        return AdoptedCase.from_parent(collector, name=name, obj=obj)
    collector.config.stash[_LEFT_ALONE][obj] = why_not
    return node


def pytest_collection_finish(session: pytest.Session) -> None:
    """Every xdist worker collects every test, so all word the notice alike, and it shows once."""
    left_alone = session.config.stash[_LEFT_ALONE]
    names: dict[str, list[str]] = {}
    for cls in dict.fromkeys(getattr(item, "cls", None) for item in session.items):
        if cls and cls in left_alone:
            names.setdefault(left_alone[cls], []).append(cls.__name__)
    if names:
        parts = "; ".join(f"{_some_of(some)} ({why})" for why, some in names.items())
        session.config.stash[_NOTICE] = f"--rank-adopt left these on their own launcher: {parts}."


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    notice = None
    if isinstance(item, AdoptedMethod):
        # pytest's unittest plugin keeps errors aside until this hook, where a ranked test's report
        # is made before that plugin has its turn.
        unittest_plugin = item.config.pluginmanager.get_plugin("unittest")
        if unittest_plugin:
            unittest_plugin.pytest_runtest_makereport(item, call)
        notice = item.stash.get(eligibility.LEFT_TO_TORCH, None)
    elif getattr(item, "cls", None) in item.config.stash[_LEFT_ALONE]:
        notice = item.config.stash.get(_NOTICE, None)
    report = yield
    if isinstance(item, AdoptedMethod):  # it has one size, so no row in the grid of sizes
        summary.remove_from_grid(report)
    if notice:
        summary.add_notice(report, notice)
    return report


def _some_of(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
