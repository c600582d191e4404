"""The session's closing grid of outcomes by rank count. It runs where the reports are shown."""

from collections import Counter

import pytest

from rankwise.verdict.grid import grid

_PRECEDENCE = ".xsF"


class Summary:
    def __init__(self) -> None:
        self._letters: dict[str, dict[int, str]] = {}
        self._commands: dict[tuple[str, int], str] = {}
        self._notices: dict[str, None] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._notices.update(dict.fromkeys(getattr(report, "rank_notices", ())))
        if not hasattr(report, "rank_cell"):
            return
        test, size = report.rank_cell
        skip = "x" if hasattr(report, "wasxfail") else "s"
        letter = "F" if report.failed else skip if report.skipped else "."
        letters = self._letters.setdefault(test, {})
        letters[size] = max(letter, letters.get(size, "."), key=_PRECEDENCE.index)
        if report.failed and (command := dict(report.user_properties).get("rank_reproduce")):
            self._commands.setdefault((test, size), str(command))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for notice in self._notices:
            terminalreporter.line(f"rankwise: {notice}", yellow=True)
        mixed = {
            t: row for t, row in sorted(self._letters.items()) if {*row.values()} >= {"F", "."}
        }
        if not mixed:
            return
        names = Counter(test.partition("::")[2] for test in mixed)
        short = all(count == 1 for count in names.values())
        terminalreporter.section("failures by rank count")
        for line in grid({t.partition("::")[2] if short else t: row for t, row in mixed.items()}):
            terminalreporter.line(line)
        # One command for each test function is enough, however many parameters it has.
        smallest: dict[str, tuple[int, str]] = {}
        for (test, size), command in sorted(self._commands.items(), key=lambda each: each[0][::-1]):
            if test in mixed:
                smallest.setdefault(test.partition("[")[0], (size, command))
        terminalreporter.line("")
        for _, command in smallest.values():
            terminalreporter.line(f"reproduce: {command}")
