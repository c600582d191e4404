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
from typing import TYPE_CHECKING

import pytest

from rankwise.launch.failure import RankFailure
from rankwise.launch.settings import DEFAULT_TIMEOUT
from rankwise.launch.supervisor import Supervisor
from rankwise.plugin.adopt import torch_internals
from rankwise.plugin.adopt.items import AdoptedMethod
from rankwise.plugin.adopt.launch import Inheritance, Launch
from rankwise.plugin.adopt.torch_internals import Case
from rankwise.plugin.collection import Plan
from rankwise.plugin.pytest_internals import TestCaseFunction
from rankwise.plugin.pytest_process import merging
from rankwise.plugin.pytest_process.ranked_run import RankedRun

if TYPE_CHECKING:
    from rankwise.plugin.pytest_process.session import RankedSession

# Processes that inherit no memory from `setUp`, so that a rank can stand in for one.
_FRESH = tuple(multiprocessing.get_context(method).Process for method in ("spawn", "forkserver"))  # type: ignore[attr-defined]
_OWN_EXIT_CODES = "tests that declare their exit codes"


class _Failure(RankFailure, RuntimeError):
    """A class that wraps the wait for its ranks knows their failure as a RuntimeError."""


class AdoptedRun(RankedRun):
    item: AdoptedMethod

    def __init__(
        self,
        session: "RankedSession",
        item: AdoptedMethod,
        plan: Plan,
        nextitem: pytest.Item | None,
    ) -> None:
        super().__init__(session, item, plan, nextitem)
        self._process_class: object = None
        self._failure: _Failure | None = None
        self._passed = False

    def setup(self) -> None:
        __tracebackhide__ = True
        self.end()  # a plugin may run the item again
        self.supervisor, self.findings = None, {}
        self._process_class, self._failure, self._passed = None, None, False
        merging.forget_failure(self.item)
        self.item.addfinalizer(partial(TestCaseFunction.teardown, self.item))
        TestCaseFunction.setup(self.item)

    def call(self) -> None:
        __tracebackhide__ = True
        case = self.item.instance
        vars(case).update(
            torch_internals.stand_ins(partial(self._launch, case), partial(self._join, case))
        )
        TestCaseFunction.runtest(self.item)

    def teardown(self, nextitem: pytest.Item | None) -> None:
        self.end()

    def report(self, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        if call.when != "call" or not self._ranks_decide(call.excinfo and call.excinfo.value):
            return None
        if self._failure:  # in place of an xfail, which pytest would go by
            call.excinfo = pytest.ExceptionInfo.from_exception(self._failure)
        if report := super().report(call):
            report.duration = call.duration  # with `setUp` and `tearDown`, as it was before
        return report

    def _ranks_decide(self, raised: object) -> bool:
        """If not, the class had the last word: `tearDown` failed, say, or it expected the error."""
        if self._failure is None:
            return self._passed and raised is None
        # From `expectedFailure`, which like `xfail` excuses nothing but an error.
        if isinstance(raised, pytest.xfail.Exception):
            return self._failure.kind != "error"
        return raised is self._failure

    def _launch(self, case: Case, process_class: object) -> None:
        self.end()  # a second call replaces the first one's ranks
        self.supervisor, self._process_class = None, process_class
        if process_class not in _FRESH:
            self._leave_to_torch(case, "tests that choose their own kind of process")
        elif torch_internals.has_own_exit_codes(case):
            self._leave_to_torch(case, _OWN_EXIT_CODES)
        elif (size := int(case.world_size)) > 0:
            seconds, particular = torch_internals.timeout_of(case)
            if not particular and self._options.timeout != DEFAULT_TIMEOUT:
                seconds = self._options.timeout
            self.plan = replace(self.plan, size=size, timeout=seconds)
            folder = tempfile.TemporaryDirectory(prefix="rankwise-")
            self.item.addfinalizer(folder.cleanup)
            arguments = torch_internals.arguments_of(case)
            if torch_internals.is_own_file(store := Path(arguments.file_name)):
                # A FileStore removes its file when its last user ends, but ranks are killed.
                self.item.addfinalizer(partial(store.unlink, missing_ok=True))
            signal_file = Path(folder.name, "failure-expected")
            self._start({}, {}, Launch(arguments, Inheritance.of_this_process(), signal_file))

    def _join(self, case: Case, test: object) -> None:
        __tracebackhide__ = True
        if self.supervisor and torch_internals.has_own_exit_codes(case, test):
            # Declared only after the ranks had started, so they start again, on an empty store.
            self.end()
            self.supervisor = None
            Path(case.file_name).write_bytes(b"")
            self._leave_to_torch(case, _OWN_EXIT_CODES)
        if torch_internals.has_processes(case):
            torch_internals.join_as_before(case, test)
        elif self.supervisor:
            self._await(self.supervisor)
        elif self._process_class:
            _skip("world_size is 0, so no rank ran this test")
        else:
            _skip("setUp did not call _spawn_processes(), so no rank ran this test")

    def _await(self, supervisor: Supervisor) -> None:
        __tracebackhide__ = True
        self._wait(supervisor, for_setup=False)
        try:
            self._conclude("call")
            if late := merging.find(supervisor):  # a rank's teardown is part of this call too
                self.findings["call"] = late
                self._raise(late)
        except RankFailure as failure:
            self._failure = _Failure(str(failure), failure.kind, failure.blamed)
        except pytest.skip.Exception as skip:
            self._let_go(supervisor)
            _skip(skip.msg or "")
            return
        if not (self._failure and self.item.config.getoption("usepdb", False)):
            self._let_go(supervisor)
        if self._failure:
            raise self._failure
        self._passed = True

    def _let_go(self, supervisor: Supervisor) -> None:
        """End the ranks before `tearDown` removes what they use."""
        if self.findings:
            supervisor.clean_up()  # so that those that can do so save their coverage
        self.end()

    def _leave_to_torch(self, case: Case, which: str) -> None:
        self.item.notice = f"--rank-adopt left {which} to run as before, in {type(case).__name__}."
        torch_internals.start_as_before(case, self._process_class)


def _skip(reason: str) -> None:
    if not torch_internals.skips_pass():
        raise unittest.SkipTest(reason) from None
