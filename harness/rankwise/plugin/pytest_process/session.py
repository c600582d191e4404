"""The hooks of a session that has ranked tests."""

from collections.abc import Generator
from typing import Any

import pytest

from rankwise.launch.failure import RankFailure
from rankwise.launch.outcome import Finding
from rankwise.patching import patch
from rankwise.plugin import every_test, import_reads, options, pytest_internals
from rankwise.plugin.other_plugins.hypothesis import HideFromHypothesis
from rankwise.plugin.planning import plan_of
from rankwise.plugin.pytest_process import merging, post_mortem, reproduce, summary
from rankwise.plugin.pytest_process.item_run import RUN_CLASS, ItemRun
from rankwise.plugin.pytest_process.ranked_run import RankedRun
from rankwise.plugin.pytest_process.reuse import IdleFault
from rankwise.plugin.pytest_process.sources import LocalSource, Source
from rankwise.plugin.pytest_process.starter import Starter
from rankwise.verdict.text import paragraphs


class RankedSession:
    """A pytest plugin while it is entered. Making it forks the template, before any test runs."""

    def __init__(self, session: pytest.Session, source: Source | None = None) -> None:
        self._config = session.config
        self._starter = Starter(session.config, source or LocalSource(session))
        self._runs: dict[pytest.Item, ItemRun] = {}
        self._pytests_debugger: Any = None  # its plugin for --pdb, while ours stands in for it

    def __enter__(self) -> None:
        plugins = self._config.pluginmanager
        if plugins.has_plugin("pdbinvoke"):
            self._pytests_debugger = plugins.unregister(name="pdbinvoke")
        plugins.register(self, "rankwise-session")
        plugins.register(HideFromHypothesis(), "rankwise-hide-from-hypothesis")

    def __exit__(self, *exception: object) -> None:
        plugins = self._config.pluginmanager
        plugins.unregister(self)
        plugins.unregister(name="rankwise-hide-from-hypothesis")
        if self._pytests_debugger:
            plugins.register(self._pytests_debugger, "pdbinvoke")
        self._starter.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        plan = plan_of(item)
        if plan is None or not isinstance(item, pytest.Function):
            return (yield)
        run_class = item.stash.get(RUN_CLASS, RankedRun)
        run = self._runs[item] = run_class(self._starter, item, plan, nextitem)
        reason = "the item's phases run in the ranks"
        patches = [
            patch(item, "setup", run.setup, reason=reason),
            patch(item, "runtest", run.call, reason=reason),
            patch(item, "teardown", lambda: None, reason=reason),
        ]
        try:
            return (yield)
        finally:
            del self._runs[item]
            for each in patches:
                each.undo()
            run.abandon()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        """The ranks go first, as their fixtures may use a `once` fixture that is about to end."""
        __tracebackhide__ = True
        run, output = self._runs.get(item), self._starter.new_output()
        try:
            if run:
                run.teardown(nextitem)
            faults = self._starter.pool.move_on(nextitem, output)
        except Exception:
            yield
            raise
        for stream, ranks, text in output.take():
            item.add_report_section(f"teardown {ranks}", stream, text)
        yield
        if run:
            run.raise_finding("teardown")
        if faults:
            _fail_for_idle_crew(item, faults[0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> pytest.TestReport | None:
        run = self._runs.get(item)
        if run is None:
            return None
        report = run.report(call)
        if report is None:
            report = pytest.TestReport.from_item_and_call(item, call)
        else:
            pytest_internals.forget_xfail(item)
        head, _, tail = item.nodeid.rpartition(run.plan.id)
        summary.place_in_grid(report, f"{head}{run.plan.backend}{tail}", run.plan.size)
        for notice in (*self._starter.notices(), *self._notices_of_imports(run)):
            summary.add_notice(report, notice)
        return report

    def pytest_exception_interact(
        self, node: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        if self._pytests_debugger is None:
            return
        run = self._runs.get(node)
        error = call.excinfo.value if call.excinfo else None
        if run and run.attempt and isinstance(error, RankFailure):
            post_mortem.debug_failure(self._config, run.attempt, report, error.blamed)
        else:
            self._pytests_debugger.pytest_exception_interact(node=node, call=call, report=report)

    def _notices_of_imports(self, run: ItemRun) -> list[str]:
        """Say what forking hid from this test, or why its ranks were not forked."""
        if not isinstance(run, RankedRun) or self._config.stash[options.KEY].attach:
            return []
        if run.plan.start == "spawn":
            reason = every_test.why_spawned(self._config)
            return [reason] if reason else []
        if self._starter.source.why_not_forked and not run.plan.backend.shares_process:
            return []
        return self._config.stash[import_reads.KEY].notices()


def _fail_for_idle_crew(item: pytest.Item, fault: IdleFault) -> None:
    """The item only happens to be the last of a scope, so its own command would prove nothing."""
    layout, verdict = fault
    command = reproduce.session_command(item.config)
    merging.note_failure(item, Finding("teardown", verdict), command)
    where = (
        f"This was on reused ranks ({layout.backend}-{layout.size}ranks), as they tore down the "
        "wider fixtures of earlier tests. Run without --rank-reuse to see which tests use them."
    )
    pytest.fail(paragraphs(str(verdict), where, f"reproduce: {command}"), pytrace=False)
