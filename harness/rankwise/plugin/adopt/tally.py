"""Counts the tests that were adopted and those that were not. The counts travel on reports."""

import pytest

from rankwise.plugin.planning import OWN_PLAN, plan_of
from rankwise.verdict.text import count

ON_OUR_RANKS = pytest.StashKey[bool]()  # whether our ranks stood in for those of torch's class

_STANDINGS = "rank_adoption"


def is_ranked(item: pytest.Item) -> bool:
    return plan_of(item) is not None


def note(report: pytest.TestReport, item: pytest.Item, watched: bool, missed: bool) -> None:
    """Say what was seen of the test's ranks in this phase."""
    facts = {
        "ported": is_ranked(item) and OWN_PLAN not in item.stash,
        "watched": watched or item.stash.get(ON_OUR_RANKS, False),
        "missed": missed,
    }
    setattr(report, _STANDINGS, [name for name, holds in facts.items() if holds])


class Tally:
    """A pytest plugin that adds the reports up. A test is adopted only if a report says so."""

    def __init__(self) -> None:
        self._facts: dict[str, set[str]] = {}  # by test

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = self._facts.setdefault(report.nodeid, set())
        facts.update(getattr(report, _STANDINGS, ()))
        if report.when == "call" and not (report.skipped and not hasattr(report, "wasxfail")):
            facts.add("ran")
        if report.failed:
            facts.add("ran")

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if terminalreporter.config.option.collectonly:
            return
        tests = {test: facts for test, facts in self._facts.items() if "ported" not in facts}
        ran = {test: facts for test, facts in tests.items() if "ran" in facts}
        left = [test for test, facts in ran.items() if "watched" not in facts or "missed" in facts]
        line = f"rankwise: {count(len(ran) - len(left), 'test')} adopted, {len(left)} not adopted"
        if len(ran) < len(tests):
            line += f", {len(tests) - len(ran)} skipped"
        verbose = terminalreporter.config.option.verbose > 0
        if left:
            line += ". Those not adopted started no ranks, or some that could not be watched"
            line += ":" if verbose else "; -v lists them."
        terminalreporter.line(line if left else f"{line}.", yellow=bool(left))
        for test in left if verbose else ():
            terminalreporter.line(f"  {test}")
