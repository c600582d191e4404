"""One adopted test, as the pytest process sees it.

pytest runs it as any unittest method. The ranks live within its call phase: `setUp` starts them,
and the test method, which torch has wrapped, waits for them.
"""

import multiprocessing
import tempfile
import unittest
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from rankwise.launch.attempt import Attempt
from rankwise.launch.failure import RankFailure
from rankwise.patching import patch
from rankwise.plugin import options
from rankwise.plugin.adopt import torch_internals
from rankwise.plugin.adopt.eligibility import LEFT_TO_TORCH
from rankwise.plugin.adopt.launch import Inheritance, RunAdopted
from rankwise.plugin.adopt.tally import ON_OUR_RANKS
from rankwise.plugin.adopt.torch_internals import Case
from rankwise.plugin.pytest_internals import TestCaseFunction
from rankwise.plugin.pytest_process.item_run import ItemRun
from rankwise.plugin.tasks import address_of
from rankwise.rank.messages import Job

# Processes that inherit no memory from `setUp`, so that a rank can stand in for one.
_FRESH = (
    multiprocessing.get_context("spawn").Process,
    multiprocessing.get_context("forkserver").Process,
)
_OWN_EXIT_CODES = "tests that declare their exit codes"


class _Failure(RankFailure, RuntimeError):
    """A class that wraps the wait for its ranks knows their failure as a RuntimeError."""


class AdoptedRun(ItemRun):
    """Runs the item's own three phases here, with one attempt in place of torch's processes."""

    item: TestCaseFunction

    def setup(self) -> None:
        __tracebackhide__ = True
        self._start_over()
        self.item.addfinalizer(partial(TestCaseFunction.teardown, self.item))
        TestCaseFunction.setup(self.item)

    def call(self) -> None:
        __tracebackhide__ = True
        case = self.item.instance
        methods = torch_internals.stand_ins(partial(self._launch, case), partial(self._join, case))
        for name, method in methods.items():
            patch(case, name, method, reason="our ranks stand in for torch's processes")
        TestCaseFunction.runtest(self.item)

    def teardown(self, nextitem: pytest.Item | None) -> None:
        self.abandon()

    def report(self, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        raised = call.excinfo.value if call.excinfo else None
        if call.when != "call" or not self._ranks_decide(raised):
            return None
        failure = self._failure
        if failure and failure.__traceback__:  # in place of an xfail, which pytest would go by
            details = type(failure), failure, failure.__traceback__
            call.excinfo = pytest.ExceptionInfo.from_exc_info(details)
        report = super().report(call)
        if report:
            report.duration = call.duration  # with `setUp` and `tearDown`, as it was before
        return report

    def _start_over(self) -> None:
        super()._start_over()
        self._process_class: object = None  # what `setUp` asked for
        self._failure: RankFailure | None = None
        self._passed = False

    def _ranks_decide(self, raised: object) -> bool:
        """If not, the class had the last word: `tearDown` failed, say, or it expected the error."""
        if self._failure is None:
            return self._passed and raised is None
        # From `expectedFailure`, which like `xfail` excuses nothing but an error.
        if isinstance(raised, pytest.xfail.Exception):
            return self._failure.kind != "error"
        return raised is self._failure

    def _launch(self, case: Case, process_class: object) -> None:
        self.abandon()  # a second call replaces the first one's ranks
        self._started, self._process_class = None, process_class
        if process_class not in _FRESH:
            self._leave_to_torch(case, "tests that choose their own kind of process")
        elif torch_internals.has_own_exit_codes(case):
            self._leave_to_torch(case, _OWN_EXIT_CODES)
        elif int(case.world_size) > 0:
            self._start(case)

    def _start(self, case: Case) -> None:
        seconds, particular = torch_internals.timeout_of(case)
        if not particular and options.given_timeout(self.item.config):
            seconds = self._options.timeout
        check = self._options.selection.defaults.get("check", True)
        self.plan = replace(self.plan, size=int(case.world_size), timeout=seconds, check=check)
        self.plan = replace(self.plan, virtual_gpus=self._options.virtual_gpus)
        folder = tempfile.TemporaryDirectory(prefix="rankwise-")
        self.item.addfinalizer(folder.cleanup)
        arguments = torch_internals.arguments_of(case)
        store = Path(arguments.file_name)
        if torch_internals.is_own_file(store):
            # A FileStore removes its file when its last user ends, but ranks are killed.
            self.item.addfinalizer(partial(store.unlink, missing_ok=True))
        self.item.stash[ON_OUR_RANKS] = True
        task = RunAdopted(
            address_of(self.item),
            self.item.location,
            folder=self._starter.new_folder(self.item),
            arguments=arguments,
            inheritance=Inheritance.of_this_process(),
            signal_file=Path(folder.name, "failure-expected"),
        )
        self._started = self._starter.start(self.item, self.plan, Job(task, self._options.seed), {})

    def _join(self, case: Case, test: object) -> None:
        __tracebackhide__ = True
        if self._started and torch_internals.has_own_exit_codes(case, test):
            # Declared only after the ranks had started, so they start again, on an empty store.
            self.abandon()
            self._started = None
            Path(case.file_name).write_bytes(b"")
            self._leave_to_torch(case, _OWN_EXIT_CODES)
        if torch_internals.has_processes(case):
            torch_internals.join_as_before(case, test)
        elif self._started:
            self._await(self._started.attempt)
        elif self._process_class:
            _skip("world_size is 0, so no rank ran this test")
        else:
            _skip("setUp did not call _spawn_processes(), so no rank ran this test")

    def _await(self, attempt: Attempt) -> None:
        __tracebackhide__ = True
        outcome = self._wait(attempt, Attempt.await_ruling)
        finding = outcome.of_test or outcome.of_teardown  # a rank's teardown is part of this call
        self._conclude(attempt, "call", finding)
        verdict = finding.verdict if finding else None
        if not (verdict and self._wants_debugger()):
            attempt.finish()  # before `tearDown` removes what the ranks use
        if verdict:
            self._failure = _Failure(str(verdict), verdict.kind, verdict.blamed)
            raise self._failure
        if finding and finding.end:
            _skip(finding.end.summary)
        else:
            self._passed = True

    def _leave_to_torch(self, case: Case, which: str) -> None:
        notice = f"--rank-adopt left {which} on torch's launcher, in {type(case).__name__}."
        self.item.stash[ON_OUR_RANKS] = False
        self.item.stash[LEFT_TO_TORCH] = notice
        torch_internals.start_as_before(case, self._process_class)


def _skip(reason: str) -> None:
    if not torch_internals.skips_pass():
        raise unittest.SkipTest(reason) from None
