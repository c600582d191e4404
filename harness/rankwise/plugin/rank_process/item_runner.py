"""Runs a pytest item inside a rank, and sends its reports to the supervisor."""

import pickle
import re
import warnings
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pytest

from rankwise.launch.output import shorten
from rankwise.plugin import once, options, pytest_internals, reports
from rankwise.plugin.other_plugins import hypothesis, randomly, syrupy
from rankwise.plugin.rank_process.fixtures import SHARED_FOLDER
from rankwise.plugin.rank_process.late_exceptions import LateExceptions
from rankwise.plugin.tasks import (
    TASK,
    LeaveScopes,
    RunItem,
    SubtestEnded,
    Warned,
    address_of,
    own_folder,
    shared_folder,
)
from rankwise.rank.context import Rank, this_rank
from rankwise.rank.frames import describe
from rankwise.rank.messages import Layout
from rankwise.rank.world import seed_rank
from rankwise.support import relying_on
from rankwise.verdict.events import Phase, PhaseEnded

if TYPE_CHECKING:
    from rankwise.fake import RankState
    from rankwise.plugin.rank_process.thread_state import ThreadState

# These act on the whole test from the pytest process, and would act again in every rank.
_OUTSIDE_ONLY = ("timeout", "rerunfailures", "pytest_timeout", "pytest_rerunfailures")
# pytest only warns when a decorator hides that the test is a generator, whose body never ran.
_RETURNED_GENERATOR = r"(?s).* returned <(class 'generator'>|generator object)"


class ItemRunner:
    """The `Runner` of a pytest session: it runs the items that the supervisor names."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._items = {address_of(item): item for item in session.items}
        self._once: dict[once.Key, bytes] = {}
        self._threads: ThreadState | None = None
        self._late = LateExceptions(self._config)
        self._started: set[int] = set()
        self._failed_subtests: dict[int, int] = {}

    def warm_up(self) -> None:
        config, plugins = self._config, self._config.pluginmanager
        if plugins.has_plugin("rankwise-rank"):
            return
        for plugin in filter(None, map(plugins.get_plugin, _OUTSIDE_ONLY)):
            plugins.unregister(plugin)
        plugins.register(_Protocol(self), "rankwise-rank")
        plugins.register(hypothesis.SameExamples(), "rankwise-same-examples")
        randomly.vary_seeds_by_rank(config)
        if config.stash[options.KEY].reuse:
            plugins.register(_Reseeding(), "rankwise-reseeding")
        plugins.register(self._late, "rankwise-late-exceptions")
        pytest_internals.remember_packages(self._session)
        re.compile(_RETURNED_GENERATOR, re.IGNORECASE)  # `filterwarnings` finds it in the cache

    def prepare(self, layout: Layout) -> "Sequence[RankState]":
        config = self._config
        self.warm_up()  # a clean interpreter had no template
        self._late.prepare(layout)
        pytest_internals.hand_capture_over(config)
        pytest_internals.use_debugger(lambda: this_rank("pytest.set_trace()").debugger())
        pytest_internals.divert_live_logs(config, lambda text: this_rank("a live log").say(text))
        pytest_internals.divert_hooks(
            config,
            {
                "pytest_runtest_logreport": self._note_subtest,
                "pytest_warning_recorded": _note_warning,
                "pytest_exception_interact": _note_error,
            },
        )
        if not layout.backend.shares_process:
            return []
        from rankwise.plugin.rank_process.thread_state import ThreadState

        with relying_on("pytest", "thread ranks"):
            pytest_internals.remember_sources()
            self._threads = ThreadState(self._session)
        return [self._threads]

    def run(self, rank: Rank, task: RunItem | LeaveScopes) -> None:
        nextitem = self._items.get(task.keep_for) if task.keep_for else None
        if isinstance(task, LeaveScopes):
            self._leave_scopes(rank, nextitem)
            return
        item = self._items.get(task.item)
        if not isinstance(item, pytest.Function):
            raise LookupError(
                f"{'::'.join(task.item)} was not collected again in a clean interpreter. "
                "A test's id must be the same in every process."
            )
        self._once = task.once
        self._failed_subtests[rank.number] = 0
        self._config.stash[SHARED_FOLDER] = _shared_folder(task)
        self._config.stash[TASK] = task
        if task.folder and rank.number not in self._started:
            pytest_internals.use_own_temp(self._config, own_folder(task.folder, rank.number))
        self._started.add(rank.number)
        for definition in filter(once.is_once, pytest_internals.fixtures_of(item)):
            value = partial(self._value_of, once.key_of(definition))
            pytest_internals.replace_fixture(definition, value)
        item.location = task.location
        if self._threads:
            self._threads.begin(rank.number, item)
        pytest_internals.start_afresh(item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        item.funcargs = {}

    def run_phases(self, item: pytest.Function, nextitem: pytest.Item | None) -> None:
        rank, hook = this_rank("a ranked test"), item.ihook
        warnings.filterwarnings("error", _RETURNED_GENERATOR, pytest.PytestWarning)

        def tear_down() -> None:
            hook.pytest_runtest_teardown(item=item, nextitem=nextitem)
            if not rank.cut_short:
                rank.observer.warn_of_unwaited()

        set_up = self._run_phase(rank, item, "setup", partial(hook.pytest_runtest_setup, item=item))
        if set_up and not self._config.getoption("setuponly", False):
            self._run_phase(rank, item, "call", partial(hook.pytest_runtest_call, item=item))
        self._run_phase(rank, item, "teardown", tear_down)

    def _run_phase(
        self, rank: Rank, item: pytest.Function, phase: Phase, action: Callable[[], None]
    ) -> bool:
        """Returns whether the phase passed."""
        # Nothing is raised on, not even pytest.exit(): it is this rank's failure.
        call: pytest.CallInfo[None] = pytest.CallInfo.from_call(action, phase)
        if call.excinfo and rank.injector.expects(call.excinfo.value):
            # The job is dying. Any other style parses torch's source, which costs a whole test.
            self._config.option.tbstyle = "native"
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        failed_subtests = self._failed_subtests[rank.number]
        if phase == "call" and report.passed and failed_subtests:
            noun = "subtest" if failed_subtests == 1 else "subtests"
            report.outcome = "failed"
            report.longrepr = f"contains {failed_subtests} failed {noun}"
        outcome = _outcome(item, report)
        error = call.excinfo.value if call.excinfo and outcome != "skipped" else None
        summary = reports.brief(report)
        text = "" if outcome == "passed" else report.longreprtext
        if error is not None and outcome == "xfailed" and not text:
            text = describe(error)[1]
        report.sections = [(title, shorten(text)) for title, text in report.sections]
        payload = reports.pack(self._config, report, without=reports.OF_THE_ITEM)
        rank.end_phase(PhaseEnded(phase, outcome, summary, text, payload), error)
        return outcome == "passed"

    def _leave_scopes(self, rank: Rank, nextitem: pytest.Item | None) -> None:
        rank.end_phase(PhaseEnded("setup", "passed"))
        rank.end_phase(PhaseEnded("call", "passed"))
        try:
            pytest_internals.tear_down_for(self._session, nextitem)
            self._late.look(rank)
        except BaseException as error:
            rank.end_phase(PhaseEnded("teardown", "failed", *describe(error)), error)
        else:
            rank.end_phase(PhaseEnded("teardown", "passed"))

    def _value_of(self, key: once.Key) -> object:
        if key not in self._once:
            once.refuse_unforeseen(key[1])
        return pickle.loads(self._once[key])

    def _note_subtest(self, report: pytest.TestReport) -> None:
        rank = this_rank("a subtest")
        self._failed_subtests[rank.number] += report.failed
        rank.remark(SubtestEnded(report.head_line or "", reports.pack(self._config, report)))


class _Protocol:
    """A pytest plugin in the rank, which replaces pytest's way of running an item."""

    def __init__(self, runner: ItemRunner) -> None:
        self._runner = runner

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function, nextitem: pytest.Item | None) -> bool:
        self._runner.run_phases(item, nextitem)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest_internals.FixtureDef[Any]) -> None:
        syrupy.refuse_in_rank(fixturedef.func)
        if once.is_once(fixturedef):  # one that the item names has been replaced by its value
            once.refuse_unforeseen(fixturedef.argname)


class _Reseeding:
    """On reused ranks, a test draws the same numbers whichever wider fixtures are already up."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        value = yield
        if request.scope != "function":
            rank = this_rank("a fixture")
            seed_rank(rank.seed, rank.number, rank.device)
        return value


def _outcome(
    item: pytest.Item, report: pytest.TestReport
) -> Literal["passed", "skipped", "xfailed", "failed"]:
    if report.skipped:
        return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    # Under a strict xfail, a rank that passes is no failure if another fails as expected.
    unexpected_passes = ["[XPASS(strict)]"]
    if isinstance(item, pytest_internals.TestCaseFunction):
        unexpected_passes.append("Unexpected success")
    if report.failed and not report.longreprtext.startswith(tuple(unexpected_passes)):
        return "failed"
    return "passed"


def _shared_folder(task: RunItem) -> Path | str:
    """The folder behind `shared_tmp_path`, or why there is none."""
    if task.no_shared_folder:
        return task.no_shared_folder
    if task.folder is None:
        return "shared_tmp_path needs pytest's tmpdir plugin."
    return shared_folder(task.folder)


def _note_warning(warning_message: warnings.WarningMessage, **_: object) -> None:
    warned = warning_message
    category = warned.category.__module__, warned.category.__qualname__
    this_rank("a warning").remark(
        Warned(str(warned.message), category, warned.filename, warned.lineno)
    )


def _note_error(call: pytest.CallInfo[None], **_: object) -> None:
    """A subtest failed: `--pdb` opens there, if nothing else fails first."""
    rank = this_rank("a subtest")
    if call.excinfo:
        rank.error = rank.error or call.excinfo.value
        rank.injector.note_failure(call.excinfo.value)
