"""`RankTestCase`: ranked tests as a unittest class."""

import difflib
import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import expecttest

from rankwise.launch import settings
from rankwise.launch.failure import RankFailure
from rankwise.launch.function_runner import Ending, refuse_unrun
from rankwise.launch.launcher import TooFewGpus
from rankwise.launch.notes import add_note
from rankwise.launch.plan import Plan, plans_for
from rankwise.launch.run import call_on_ranks
from rankwise.launch.tear_down import method_name, nothing, postpone, standing_in
from rankwise.rank import context
from rankwise.rank.frames import describe
from rankwise.rank.lost_peers import lost_a_peer
from rankwise.verdict.events import PhaseEnded

if TYPE_CHECKING:
    import torch

__unittest = True  # unittest and pytest leave this module's frames out of tracebacks
_GUARDED = "_rankwise_in_ranks_only"


class _WorldSize:
    """`self.world_size`: the real one in a rank, and outside, what a ported class declares."""

    def __init__(self, declared: object = None) -> None:
        self.declared = declared

    def __get__(self, instance: object, owner: type) -> object:
        if context.running is not None:
            return context.running.layout.size
        if isinstance(self.declared, property):
            return self if instance is None else self.declared.__get__(instance, owner)
        return self.declared


class RankTestCase(expecttest.TestCase):
    """Runs each test method on N ranks, with `setUp` and `tearDown` in every one.

    The class attributes are the arguments of the `ranks` marker.
    """

    ranks: int | Sequence[int] | None = None
    backend: str | Sequence[str] | None = None
    device: str | None = None
    timeout: float | None = None
    only: bool = False
    check: settings.Check | None = None
    # These have no value here, which would hide a mixin's helper of the same name.
    init: bool
    nodes: int
    start: str

    if TYPE_CHECKING:
        world_size: int
    else:
        world_size = _WorldSize()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = inspect.getattr_static(cls, "world_size")
        if not isinstance(declared, _WorldSize):
            type.__setattr__(cls, "world_size", _WorldSize(declared))
        for name in ("setUpClass", "tearDownClass"):
            method = inspect.getattr_static(cls, name)
            if isinstance(method, classmethod) and not hasattr(method.__func__, _GUARDED):
                setattr(cls, name, classmethod(_in_ranks_only(method.__func__)))

    @property
    def rank(self) -> int:
        return context.this_rank("self.rank").number

    @property
    def rank_device(self) -> "torch.device":
        return context.this_rank("self.rank_device").device

    @functools.cached_property  # which a class may assign to, for a use of its own
    def rank_attempt(self) -> int:
        return context.this_rank("self.rank_attempt").injector.restarts

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        name = method_name(self)
        method = getattr(self, name)
        if context.running is not None:
            setattr(self, name, _refusing_to_pass_unrun(method))
            return super().run(result)

        # unittest does the bookkeeping, skip decorators included, around a stand-in for the test.
        def on_ranks() -> None:
            _run_under_unittest(self, name, _expects_failure(self, method))

        functools.update_wrapper(on_ranks, inspect.unwrap(method), updated=())
        functools.update_wrapper(on_ranks, method, assigned=())  # the marks of skip decorators
        with standing_in(self, {name: on_ranks, "setUp": nothing, "tearDown": nothing}):
            return super().run(result)


def request_of(cls: type[RankTestCase]) -> settings.RankRequest:
    """The class's attributes, checked."""
    instance = cls("runTest")
    keywords = {name: _setting(instance, name) for name in settings.ARGUMENTS}
    sizes = _declared_sizes(instance)
    if sizes is None:
        return settings.read_request([], keywords)
    if isinstance(sizes, list | tuple | range):
        return settings.read_request(sizes, keywords)
    return settings.read_request([sizes], keywords)


def _declared_sizes(case: RankTestCase) -> object:
    """`ranks` or `world_size`, whichever is set in the nearer class."""
    for base in type(case).__mro__:
        ranks, world_size = vars(base).get("ranks"), vars(base).get("world_size")
        if ranks is not None:
            return ranks
        if isinstance(world_size, _WorldSize) and world_size.declared is not None:
            return world_size.__get__(case, type(case))
    return None


def _setting(case: RankTestCase, name: str) -> object:
    """A ported class may use the name for a helper, or for a property that needs its rank."""
    if name in ("init", "nodes", "start"):
        return _later_setting(case, name)
    with suppress(context.OutsideRanks):
        value = getattr(case, name)
        if not inspect.isroutine(value):
            return value
    return getattr(RankTestCase, name)


def _later_setting(case: RankTestCase, name: str) -> object:
    """The first release left these names free, so only what looks like a setting is one.

    A near miss counts too, to be refused.
    """
    try:
        value = getattr(case, name)
    except Exception:  # it is not set, or is a property that needs `setUp`
        return None
    if name == "start":
        fits = bool(difflib.get_close_matches(str(value).lower(), ("fork", "forkserver", "spawn")))
    elif name == "init":
        fits = str(value).lower() in ("true", "false")
    else:
        fits = str(value).isdecimal()
    return value if fits else None


def _in_ranks_only(method: Callable[[type], None]) -> Callable[[type], None]:
    @functools.wraps(method)
    def guarded(cls: type) -> None:
        if context.running is not None:
            method(cls)

    setattr(guarded, _GUARDED, True)
    return guarded


def _refusing_to_pass_unrun(method: Callable[[], object]) -> Callable[[], None]:
    @functools.wraps(method)
    def checked() -> None:
        refuse_unrun(method())

    return checked


def _expects_failure(case: unittest.TestCase, method: object) -> bool:
    return any(getattr(each, "__unittest_expecting_failure__", False) for each in (case, method))


def _run_under_unittest(case: RankTestCase, name: str, expecting_failure: bool) -> None:
    every_plan = plans_for(request_of(type(case)))
    plans = [plan for plan in every_plan if not plan.why_impossible]
    if not plans:
        raise unittest.SkipTest(every_plan[0].why_impossible)
    if len(plans) > 1 and not expecting_failure:
        for plan in plans:
            with case.subTest(plan.id):
                _run_plan(case, name, plan, expecting_failure)
        return
    # A failure is expected of every plan. As subtests, one's failure would excuse the others.
    *earlier, last = plans
    for plan in earlier:
        with suppress(case.failureException):
            _run_plan(case, name, plan, expecting_failure)
            return
    _run_plan(case, name, last, expecting_failure)


def _run_plan(case: RankTestCase, name: str, plan: Plan, expecting_failure: bool) -> None:
    cls = type(case)
    try:
        ends = call_on_ranks(
            _run_in_rank, (cls, name), plan, case=cls, name=f"{case.id()}[{plan.id}]"
        )
    except TooFewGpus as error:
        raise unittest.SkipTest(str(error)) from None
    except RankFailure as failure:
        if expecting_failure and failure.kind != "error":
            case.addCleanup(case.fail, str(failure))  # only an error can be expected
        raise case.failureException(str(failure)) from None
    for end in ends:
        if end.outcome == "skipped":
            raise unittest.SkipTest(end.summary)


class _FirstProblem(unittest.TestResult):
    """In a rank: reports the test's first failure or skip, and only then tears it down."""

    def __init__(self, tear_down: Callable[[], None]) -> None:
        super().__init__()
        self.end: PhaseEnded | None = None
        self._tear_down = tear_down

    def stopTest(self, test: unittest.TestCase) -> None:
        end, self.end = self.end, None
        if end:
            context.this_rank("a RankTestCase").end_phase(end)
        try:
            self._tear_down()
        except BaseException:
            self.addError(test, sys.exc_info())

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        context.this_rank("a RankTestCase").injector.note_failure(err[1])
        if self.end is None or self.end.outcome == "skipped":
            error = err[1]
            self.end = PhaseEnded("call", "failed", *describe(error), lost_peer=lost_a_peer(error))

    addFailure = addExpectedFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            add_note(err[1], f"in {subtest}")
            self.addError(test, err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        if not hasattr(test, "test_case"):  # a skipped subtest is not a skipped test
            self.end = self.end or PhaseEnded("call", "skipped", reason)


def _run_in_rank(cls: type[RankTestCase], name: str) -> None:
    case = cls(name)
    result = _FirstProblem(postpone(case))
    unittest.TestSuite([case]).run(result)
    if result.end:
        raise Ending(result.end)
