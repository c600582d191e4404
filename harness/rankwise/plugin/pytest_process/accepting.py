"""Under EXPECTTEST_ACCEPT: snapshots travel on reports to the one process that writes them."""

from collections.abc import Generator

import pytest

from rankwise.launch import snapshots
from rankwise.rank.snapshots import Snapshot, defer_accepting

_SNAPSHOTS = "rank_snapshots"  # the attribute of a report


class Accepting:
    """A pytest plugin that gathers the session's snapshots, and rewrites them at its end."""

    def __init__(self, config: pytest.Config) -> None:
        self._is_worker = hasattr(config, "workerinput")
        self._book = snapshots.Book()
        self._unsent: list[Snapshot] = []
        self._rewritten = 0
        self._complaints: list[str] = []
        # Ordinary tests' snapshots wait too: an early edit would move the lines of all the others.
        config.add_cleanup(defer_accepting(self._unsent.append))
        config.add_cleanup(snapshots.hand_over_to(self._unsent.append))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._unsent:
            setattr(report, _SNAPSHOTS, [tuple(each) for each in dict.fromkeys(self._unsent)])
            self._unsent.clear()
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_worker:
            return
        for fields in getattr(report, _SNAPSHOTS, ()):
            complaint = self._book.add(Snapshot(*fields), report.nodeid)
            if complaint and report.passed:
                report.outcome, report.longrepr = "failed", complaint

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._rewritten, self._complaints = self._book.write()
        if self._complaints and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._rewritten:
            noun = "snapshot" if self._rewritten == 1 else "snapshots"
            terminalreporter.line(f"expecttest: rewrote {self._rewritten} {noun}")
        for complaint in self._complaints:
            terminalreporter.line(complaint, red=True)
