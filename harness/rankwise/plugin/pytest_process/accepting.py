"""Under EXPECTTEST_ACCEPT: snapshots travel on reports to the one process that writes them."""

from collections.abc import Generator

import pytest

from rankwise.launch import snapshots
from rankwise.rank.snapshots import Snapshot, defer_accepting


class Accepting:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._book = snapshots.Book()
        self._unsent: list[Snapshot] = []
        self._result: tuple[int, list[str]] = (0, [])
        # Ordinary tests' snapshots wait too: an early edit would move the lines of all the others.
        config.add_cleanup(defer_accepting(self._unsent.append))
        previous, snapshots.keeper = snapshots.keeper, self._unsent.append
        config.add_cleanup(lambda: setattr(snapshots, "keeper", previous))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._unsent:
            vars(report)["rank_snapshots"] = [tuple(each) for each in dict.fromkeys(self._unsent)]
            self._unsent.clear()
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(self._config, "workerinput"):
            return
        for fields in getattr(report, "rank_snapshots", ()):
            if (complaint := self._book.add(Snapshot(*fields), report.nodeid)) and report.passed:
                report.outcome, report.longrepr = "failed", complaint

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._result = self._book.write()
        if self._result[1] and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        count, complaints = self._result
        if count:
            terminalreporter.line(f"expecttest: rewrote {count} snapshot{'s' * (count != 1)}")
        for complaint in complaints:
            terminalreporter.line(complaint, red=True)
