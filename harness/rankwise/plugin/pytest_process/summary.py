"""The session's closing notices and its grid of outcomes by rank count.

They travel on reports, since under xdist the process that shows them runs no test.
"""

import pytest

from rankwise.verdict.grid import grid

_CELL = "rank_cell"
_NOTICES = "rank_notices"
_PRECEDENCE = ".xsF"  # of the letters of one item's phases


def place_in_grid(report: pytest.TestReport, test: str, size: int) -> None:
    """`test` is the item's id without its size."""
    setattr(report, _CELL, (test, size))


def remove_from_grid(report: pytest.TestReport) -> None:
    setattr(report, _CELL, None)


def add_notice(report: pytest.TestReport, notice: str) -> None:
    """The summary shows a notice once, however many reports carry it."""
    setattr(report, _NOTICES, [*getattr(report, _NOTICES, ()), notice])


class Summary:
    """A pytest plugin that gathers what the reports carry, and shows it at the end."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[int, str]] = {}  # each test's letter at each size
        self._commands: dict[tuple[int, str], str] = {}  # by size and test
        self._notices: dict[str, None] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._notices.update(dict.fromkeys(getattr(report, _NOTICES, ())))
        cell = getattr(report, _CELL, None)
        if cell is None:
            return
        test, size = cell
        row = self._rows.setdefault(test, {})
        row[size] = max(_letter_of(report), row.get(size, "."), key=_PRECEDENCE.index)
        command = dict(report.user_properties).get("rank_reproduce")
        if report.failed and command:
            self._commands.setdefault((size, test), str(command))

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for notice in self._notices:
            terminalreporter.line(f"rankwise: {notice}", yellow=True)
        mixed = {
            test: row for test, row in sorted(self._rows.items()) if {"F", "."} <= {*row.values()}
        }
        if not mixed:
            return
        terminalreporter.section("failures by rank count")
        for line in grid(_without_files(mixed)):
            terminalreporter.line(line)
        # One command for each test function is enough, however many parameters it has.
        smallest: dict[str, str] = {}
        for (_, test), command in sorted(self._commands.items()):
            if test in mixed:
                smallest.setdefault(test.partition("[")[0], command)
        terminalreporter.line("")
        for command in smallest.values():
            terminalreporter.line(f"reproduce: {command}")


def _letter_of(report: pytest.TestReport) -> str:
    if report.failed:
        return "F"
    if report.skipped:
        return "x" if hasattr(report, "wasxfail") else "s"
    return "."


def _without_files(rows: dict[str, dict[int, str]]) -> dict[str, dict[int, str]]:
    """Leave out the tests' files, unless two tests would then have one name."""
    shortened = {test.partition("::")[2]: row for test, row in rows.items()}
    return shortened if len(shortened) == len(rows) else rows
