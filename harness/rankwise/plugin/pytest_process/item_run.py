"""What every kind of ranked item does with its attempts, in the pytest process.

pytest still runs its own protocol on the item, so that other plugins' hooks work. Only the work of
each phase is replaced, by waiting for the ranks, and each phase's report by one merged from theirs.
"""

from abc import ABC, abstractmethod
from bdb import BdbQuit
from collections.abc import Callable

import pytest

from rankwise.launch.attempt import Attempt
from rankwise.launch.failure import RankFailure
from rankwise.launch.outcome import Finding, Outcome
from rankwise.launch.plan import Plan
from rankwise.launch.series import Variation
from rankwise.plugin import options
from rankwise.plugin.pytest_process import merging, remarks, reproduce
from rankwise.plugin.pytest_process.starter import ItemAttempt, Starter
from rankwise.verdict.events import PHASES, Phase
from rankwise.verdict.injected import Target
from rankwise.verdict.text import count, paragraphs


class ItemRun(ABC):
    """One run of an item. pytest calls `setup`, `call` and `teardown` in place of the item's."""

    def __init__(
        self, starter: Starter, item: pytest.Function, plan: Plan, nextitem: pytest.Item | None
    ) -> None:
        self.item, self.plan = item, plan
        self._starter, self._nextitem = starter, nextitem
        self._options = item.config.stash[options.KEY]
        self._started: ItemAttempt | None = None
        self._variation = Variation(self._options.seed)
        self._fault: Target | None = None  # the injected one that the latest attempt was about
        self._findings: dict[Phase, Finding] = {}  # what decides each phase that did not pass

    @abstractmethod
    def setup(self) -> None: ...

    @abstractmethod
    def call(self) -> None: ...

    @abstractmethod
    def teardown(self, nextitem: pytest.Item | None) -> None:
        """What it finds is raised by `raise_finding`, once pytest's own teardown has run."""

    @property
    def attempt(self) -> Attempt | None:
        """The latest."""
        return self._started.attempt if self._started else None

    def raise_finding(self, phase: Phase) -> None:
        """Other plugins tell a phase's outcome by what it raised."""
        __tracebackhide__ = True
        finding = self._findings.get(phase)
        verdict = finding.verdict if finding else None
        if verdict:
            raise RankFailure(str(verdict), verdict.kind, verdict.blamed)
        if finding and finding.end:
            pytest.skip(finding.end.summary)

    def report(self, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        """The merged report; None where pytest's own is right, as for a skip marker."""
        phase = next(each for each in PHASES if each == call.when)
        finding = self._findings.get(phase)
        if self._started is None or (call.excinfo and not finding):
            return None
        closing = ""
        if finding and finding.verdict:
            command = reproduce.command(self.item, self.plan, self._variation.seed, self._fault)
            closing = paragraphs(self._circumstances(self._started), f"reproduce: {command}")
            merging.note_failure(self.item, finding, command, self._fault)
        ends = self._started.attempt.outcome.ends_of(phase)
        return merging.merged_report(self.item, ends, call, finding, closing)

    def abandon(self) -> None:
        """End any ranks that are left."""
        if self._started:
            self._started.attempt.abandon()

    def _start_over(self) -> None:
        """A plugin may run the item again."""
        self.abandon()
        self._started, self._findings = None, {}
        merging.forget_failure(self.item)

    def _wait(self, attempt: Attempt, wait: Callable[[Attempt], Outcome]) -> Outcome:
        try:
            return wait(attempt)
        except pytest.fail.Exception:  # pytest-timeout's alarm: its limit is the shorter one
            return attempt.time_out()
        except BdbQuit:
            pytest.exit("Quitting debugger")

    def _conclude(self, attempt: Attempt, phase: Phase, finding: Finding | None) -> None:
        """Note what decides a phase, and pass on all that the ranks have shown by its end."""
        if finding:
            self._findings[phase] = finding
        remarks.pass_on(self.item, attempt.take_remarks())
        merging.add_sections(self.item, attempt.outcome, attempt.output, phase)

    def _wants_debugger(self) -> bool:
        return bool(self.item.config.getoption("usepdb", False))

    def _circumstances(self, started: ItemAttempt) -> str:
        notes = []
        if started.earlier_tests:
            notes.append(
                f"These ranks were reused, after {count(started.earlier_tests, 'earlier test')}. "
                "If the test passes by itself, one of those left something behind."
            )
        if self._variation.note:
            notes.append(self._variation.note)
        return " ".join(notes)


# On an item that runs in a way of its own.
RUN_CLASS = pytest.StashKey[
    Callable[[Starter, pytest.Function, Plan, pytest.Item | None], ItemRun]
]()
