"""The hooks of a session that has ranked tests."""

import itertools
import re
import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pytest

from rankwise.launch.failure import RankFailure
from rankwise.launch.output import Captured, Live, Output
from rankwise.plugin import pytest_internals
from rankwise.plugin.collection import plan_of
from rankwise.plugin.pytest_process import merging, reproduce
from rankwise.plugin.pytest_process.crews import Crews, LocalSource, Source
from rankwise.plugin.pytest_process.ranked_run import RankedRun
from rankwise.rank.messages import Layout
from rankwise.verdict.text import paragraphs
from rankwise.verdict.verdicts import Verdict


class RankedSession:
    """A pytest plugin while it is entered. Entering forks the template, before any test runs."""

    def __init__(self, session: pytest.Session, source: Source | None = None) -> None:
        self._config = session.config
        self.crews = Crews(source or LocalSource(session), session.config)
        self._runs: dict[pytest.Item, RankedRun] = {}
        self._serials = itertools.count()
        self._own_debugger: Any = None

    def __enter__(self) -> Self:
        plugins = self._config.pluginmanager
        if plugins.has_plugin("pdbinvoke"):
            self._own_debugger = plugins.unregister(name="pdbinvoke")
        plugins.register(self, "rankwise-session")
        return self

    def __exit__(self, *exception: object) -> None:
        plugins = self._config.pluginmanager
        plugins.unregister(self)
        if self._own_debugger:
            plugins.register(self._own_debugger, "pdbinvoke")
        self.crews.close()

    def new_folder(self, item: pytest.Item) -> Path | None:
        """A name under pytest's temporary folder. Nothing is made unless a rank asks for it."""
        base, name = pytest_internals.base_temp(self._config), re.sub(r"\W", "_", item.name)
        return base and base / f"{name[:30]}{next(self._serials)}"

    def new_output(self) -> Output:
        live = self._config.getoption("capture", "no") in ("no", "tee-sys")
        return Live() if live else Captured()

    @contextmanager
    def terminal(self) -> Iterator[None]:
        """Suspend pytest's capturing, of standard input too, and pytest-timeout's alarm."""
        manager = self._config.pluginmanager.getplugin("capturemanager")
        main = threading.current_thread() is threading.main_thread()
        alarm = signal.setitimer(signal.ITIMER_REAL, 0) if main else None
        try:
            with pytest_internals.capture_suspended(manager):
                yield
        finally:
            if alarm:
                signal.setitimer(signal.ITIMER_REAL, *alarm)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        plan = plan_of(item)
        if plan is None or not isinstance(item, pytest.Function):
            return (yield)
        make_run = getattr(item, "rank_run", RankedRun)  # an adopted test brings its own
        run = self._runs[item] = make_run(self, item, plan, nextitem)
        stand_ins = {"setup": run.setup, "runtest": run.call, "teardown": lambda: None}
        vars(item).update(stand_ins)
        try:
            return (yield)
        finally:
            del self._runs[item]
            for name in stand_ins:
                delattr(item, name)
            run.end()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        """The ranks go first, as their fixtures may use a `once` fixture that is about to end."""
        __tracebackhide__ = True
        run, output = self._runs.get(item), self.new_output()
        try:
            if run:
                run.teardown(nextitem)
            faults = self.crews.move_on(nextitem, output)
        except Exception:
            yield
            raise
        for stream, ranks, text in output.take():
            item.add_report_section(f"teardown {ranks}", stream, text)
        yield
        if run:
            run.conclude_teardown()
        if faults:
            _fail_for_kept_ranks(item, *faults[0])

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
        vars(report)["rank_cell"] = f"{head}{run.plan.backend}{tail}", run.plan.size
        if why_not_forked := self.crews.source.why_not_forked:
            notice = f"ranks started as clean interpreters, which is slower, as {why_not_forked}."
            vars(report)["rank_notices"] = [notice]
        return report

    def pytest_exception_interact(
        self, node: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        if self._own_debugger is None:
            return
        run = self._runs.get(node)
        if not (run and call.excinfo and isinstance(failure := call.excinfo.value, RankFailure)):
            self._own_debugger.pytest_exception_interact(node=node, call=call, report=report)
            return
        writer = self._config.get_terminal_writer()
        writer.line()
        for title, text in report.sections:
            writer.sep(">", title)
            writer.line(text.rstrip("\n"))
        writer.sep(">", "traceback")
        report.toterminal(writer)
        rank = run.rank_to_debug(failure.blamed)
        if rank is None or run.supervisor is None:
            writer.sep(">", "no rank is left to debug")
            return
        writer.sep(">", f"entering PDB in rank {rank}")
        pytest_internals.mark_as_debugged(report)
        if run.supervisor.debug(rank):
            pytest.exit("Quitting debugger")


def _fail_for_kept_ranks(item: pytest.Item, layout: Layout, fault: Verdict) -> None:
    """The item only happens to be the last of a scope, so its own command would prove nothing."""
    command = reproduce.session_command(item.config)
    merging.note_failure(item, merging.Finding("teardown", fault), command)
    where = (
        f"This was on reused ranks ({layout.backend}-{layout.size}ranks), as they tore down the "
        "wider fixtures of earlier tests. Run without --rank-reuse to see which tests use them."
    )
    pytest.fail(paragraphs(str(fault), where, f"reproduce: {command}"), pytrace=False)
