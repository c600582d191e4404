"""Makes an item of a ranked test for each size and backend. This module is a pytest plugin.

Every session loads it, so it uses public names of pytest alone.
"""

import inspect
import sys
from collections.abc import Generator
from typing import NoReturn

import pytest

from rankwise.launch import settings
from rankwise.launch.settings import SettingError
from rankwise.plugin import every_test, named_ids, options
from rankwise.plugin.planning import PARAMETER, deselect, plan_of, plans_in_session
from rankwise.support import Unsupported, relying_on

# Why no ranked test can run with the libraries that are installed.
UNSUPPORTED = pytest.StashKey[str]()


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    definition = metafunc.definition
    try:
        if marker:
            request = settings.read_request(marker.args, marker.kwargs)
        elif metafunc.config.stash[options.KEY].all:
            request = every_test.request_for_unmarked(metafunc.config)
        else:
            return
        plans = plans_in_session(request, definition, definition.nodeid)
    except SettingError as error:
        message = f"{definition.name}: {_as_written(marker) if marker else '--rank-all'}: {error}"
        raise pytest.fail.Exception(message, pytrace=False) from None
    metafunc.fixturenames.append(PARAMETER)
    metafunc.parametrize(PARAMETER, plans, ids=[plan.id for plan in plans])


@pytest.hookimpl(wrapper=True, specname="pytest_pycollect_makeitem")
def pytest_refuse_clashing_parameters(name: str) -> Generator[None, object, object]:
    made = yield
    for item in made if isinstance(made, list) else ():
        # Under --rank-all, a test that has no marker knows nothing of our fixtures.
        if not (plan_of(item) and hasattr(item, "callspec") and item.get_closest_marker("ranks")):
            continue
        clashes = item.callspec.params.keys() & {"rank", "world_size"}
        if clashes:
            _refuse(
                f"{name} is parametrised over {min(clashes)!r}, which a ranked test gets from "
                "rankwise. Rename the parameter (to lora_rank, say); give sizes in ranks(1, 2)."
            )
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> pytest.Collector | None:
    # A class can derive only from what has been imported.
    unittest = sys.modules.get("unittest")
    testcase = sys.modules.get("rankwise.launch.testcase")
    if not (unittest and isinstance(obj, type) and issubclass(obj, unittest.TestCase)):
        return None
    tests = [getattr(obj, test) for test in unittest.TestLoader().getTestCaseNames(obj)]
    marked = any(map(_has_marker, (*obj.__mro__, *tests)))
    if testcase and issubclass(obj, testcase.RankTestCase):
        if marked:
            _refuse(f"{name} is a RankTestCase, so it takes no marker. Set `ranks = (1, 2)` on it.")
        if obj is not testcase.RankTestCase and not inspect.isabstract(obj):
            return _collect_rank_test_case(collector, name, obj)
    elif tests and (marked or collector.get_closest_marker("ranks")):
        _refuse(
            f"{name} is a unittest.TestCase, which @pytest.mark.ranks cannot run. "
            "Derive it from rankwise.RankTestCase, and set `ranks = (1, 2)` on it."
        )
    elif collector.config.stash[options.KEY].all and not inspect.isabstract(obj):
        return _collect_rank_test_case(collector, name, obj)
    return None


def _collect_rank_test_case(parent: pytest.Collector, name: str, cls: type) -> pytest.Collector:
    try:
        with relying_on("pytest", "RankTestCase"):
            from rankwise.plugin.ranked_case import RankedCase
    except Unsupported as error:
        raise parent.CollectError(str(error)) from None
    return RankedCase.from_parent(parent, name=name, obj=cls)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    deselect(config, items, lambda item, plan: not (plan.selected or named_ids.is_named(item)))
    deselect(config, items, lambda _, plan: bool(plan.why_impossible))


def pytest_runtest_setup(item: pytest.Item) -> None:
    """A ranked test that cannot have its ranks must not pass in one process, or at other sizes."""
    if not isinstance(item, pytest.Function):
        return
    if UNSUPPORTED in item.config.stash and plan_of(item):
        _refuse(item.config.stash[UNSUPPORTED])
    parameter_marks = item.callspec.marks if hasattr(item, "callspec") else []
    on_parameter = any(mark.name == "ranks" for mark in parameter_marks)
    if on_parameter or (item.get_closest_marker("ranks") and not plan_of(item)):
        _refuse(
            "the ranks marker was added to one parameter, or after collection, where it cannot "
            "make items. Put it on the function, its class or its module."
        )


def _as_written(marker: pytest.Mark) -> str:
    keywords = [f"{name}={value!r}" for name, value in marker.kwargs.items()]
    return f"@pytest.mark.ranks({', '.join([*map(repr, marker.args), *keywords])})"


def _has_marker(thing: object) -> bool:
    marks = getattr(thing, "pytestmark", [])
    if not isinstance(marks, list):
        marks = [marks]
    return any(mark.name == "ranks" for mark in marks)


def _refuse(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)
