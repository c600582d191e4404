"""Makes an item of a ranked test for each size and backend. This module is a pytest plugin."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import pytest

from rankwise.backends import Backend
from rankwise.launch import settings
from rankwise.launch.settings import RankRequest, SettingError
from rankwise.plugin import options, pytest_internals
from rankwise.plugin.pytest_internals import TestCaseFunction, UnitTestCase

_PARAMETER = "_rankwise_plan"


@dataclass(frozen=True)
class Plan:
    """How one item runs."""

    size: int
    backend: Backend
    device: str
    timeout: float
    check: bool
    selected: bool = True
    grouped: bool = True  # False for a test that makes the default group itself

    @property
    def id(self) -> str:
        return f"{self.backend}-{self.size}ranks"


def plan_of(item: pytest.Item) -> Plan | None:
    callspec = getattr(item, "callspec", None)
    plan = callspec.params.get(_PARAMETER) if callspec else getattr(item, "rank_plan", None)
    return plan if isinstance(plan, Plan) else None


def plans_for(request: RankRequest, config: pytest.Config) -> list[Plan]:
    """At least one plan: with no size or backend left, one that is then deselected."""
    chosen = config.stash[options.KEY]
    sizes = chosen.sizes or request.sizes
    if request.only:
        sizes = tuple(size for size in sizes if size in request.sizes)
    backends = chosen.default_backends
    if request.backend:
        backends = tuple(b for b in request.backend if b in (chosen.backends or request.backend))

    def plan(backend: Backend, size: int, selected: bool = True) -> Plan:
        if selected:
            settings.check_limit(size, backend, chosen.most_processes, chosen.most_threads)
        device = settings.resolve_device(request.device, backend, chosen.device)
        return Plan(
            size, backend, device, request.timeout or chosen.timeout, request.check, selected
        )

    plans = [plan(backend, size) for backend in backends for size in sizes]
    return plans or [plan((request.backend or backends)[0], request.sizes[0], selected=False)]


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    name = metafunc.definition.name
    if clashes := pytest_internals.parametrized_names(metafunc) & {"rank", "world_size"}:
        _refuse(
            f"{name} is parametrised over {min(clashes)!r}, which a ranked test gets from "
            "rankwise. Rename the parameter (to lora_rank, say); give sizes in ranks(1, 2)."
        )
    try:
        plans = plans_for(settings.read_request(marker.args, marker.kwargs), metafunc.config)
    except SettingError as error:
        given = [*map(repr, marker.args), *(f"{k}={v!r}" for k, v in marker.kwargs.items())]
        problem = f"{name}: @pytest.mark.ranks({', '.join(given)}): {error}"
    else:
        metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(_PARAMETER, plans, ids=[plan.id for plan in plans])
        return
    _refuse(problem)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: Any
) -> pytest.Collector | None:
    unittest, cases = sys.modules.get("unittest"), sys.modules.get("rankwise.launch.testcase")
    if not (unittest and isinstance(obj, type) and issubclass(obj, unittest.TestCase)):
        return None
    tests = [getattr(obj, test) for test in unittest.TestLoader().getTestCaseNames(obj)]
    marked = any(map(_has_marker, (*obj.__mro__, *tests)))
    if cases and issubclass(obj, cases.RankTestCase):
        if marked:
            _refuse(f"{name} is a RankTestCase, so it takes no marker. Set `ranks = (1, 2)` on it.")
        if obj is not cases.RankTestCase and not inspect.isabstract(obj):
            return RankedCase.from_parent(collector, name=name, obj=obj)
    elif tests and (marked or collector.get_closest_marker("ranks")):
        _refuse(
            f"{name} is a unittest.TestCase, which @pytest.mark.ranks cannot run. "
            "Derive it from rankwise.RankTestCase, and set `ranks = (1, 2)` on it."
        )
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    unwanted = {item: None for item in items if (plan := plan_of(item)) and not plan.selected}
    if unwanted:
        items[:] = [item for item in items if item not in unwanted]
        config.hook.pytest_deselected(items=list(unwanted))


def pytest_runtest_setup(item: pytest.Item) -> None:
    """A marker that came too late must not let its test pass in one process, or at other sizes."""
    if not isinstance(item, pytest.Function):
        return
    on_parameter = hasattr(item, "callspec") and any(m.name == "ranks" for m in item.callspec.marks)
    if on_parameter or (item.get_closest_marker("ranks") and not plan_of(item)):
        _refuse(
            "the ranks marker was added to one parameter, or after collection, where it cannot "
            "make items. Put it on the function, its class or its module."
        )


class RankedMethod(TestCaseFunction):
    def _getinstance(self) -> object:
        return self.cls(self.originalname)

    def runtest(self) -> None:
        __tracebackhide__ = True
        from rankwise.launch.tear_down import postpone

        self.addfinalizer(postpone(self.instance))
        super().runtest()


class RankedCase(UnitTestCase):
    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        methods = [item.name for item in super().collect()]
        try:
            plans = plans_for(self.request(), self.config) if methods else []
        except SettingError as error:
            raise self.CollectError(f"{self.name}: {error}") from None
        return list(self._items(methods, plans))

    def request(self) -> RankRequest:
        from rankwise.launch.testcase import request_of

        return request_of(self.obj)

    def _items(self, methods: list[str], plans: list[Plan]) -> Iterator[pytest.Item]:
        for method in methods:
            for plan in plans:
                item = RankedMethod.from_parent(
                    self,
                    name=f"{method}[{plan.id}]",
                    originalname=method,
                    callspec=pytest_internals.call_spec(_PARAMETER, plan, plan.id),
                )
                item.add_marker(pytest.mark.ranks(plan.size))  # so that `-m ranks` selects it
                yield item


def _has_marker(thing: object) -> bool:
    marks = getattr(thing, "pytestmark", [])
    return any(mark.name == "ranks" for mark in (marks if isinstance(marks, list) else [marks]))


def _refuse(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)
