"""The run of an item that has the marker, or is a method of a `RankTestCase`."""

from pathlib import Path

import pytest

from rankwise.launch.attempt import Attempt
from rankwise.launch.outcome import Outcome
from rankwise.launch.series import Schedules, Variation
from rankwise.launch.supervisor import Remarks
from rankwise.launch.sweep import Sweep
from rankwise.plugin import once
from rankwise.plugin.pytest_process import remarks, sweeping
from rankwise.plugin.pytest_process.item_run import ItemRun
from rankwise.plugin.pytest_process.starter import ItemAttempt
from rankwise.plugin.tasks import RunItem, SubtestEnded, Warned, address_of, shared_folder
from rankwise.rank.messages import Job
from rankwise.verdict.text import paragraphs


class RankedRun(ItemRun):
    """The ranks run all three phases. The setup is the first attempt's; later ones are the call."""

    def setup(self) -> None:
        __tracebackhide__ = True
        self._start_over()
        self._once_values, self._wide_values = once.set_up(self.item)
        self._series = self._new_series()
        self._fresh = sweeping.looks_injected(self.item)
        self._folder: Path | None = None
        self._last_words: list[tuple[str, str, str]] = []  # the output of a job that died
        self._remarks: Remarks = []  # of the run that counted a sweep's points
        attempt = self._start(self._series.first()).attempt
        finding = self._wait(attempt, Attempt.await_setup).of_test
        if finding and finding.phase == "setup":
            self._conclude(attempt, "setup", finding)
            self.raise_finding("setup")

    def call(self) -> None:
        __tracebackhide__ = True
        started = self._started
        if started is None:
            return
        while True:
            outcome = self._wait(started.attempt, Attempt.await_ruling)
            following = self._choose_next(started, outcome)
            if following is None or not self._finish_before_another(started):
                break
            started = self._start(following)
        if self._series.has_blocks:
            outcome = self._end_sweep(outcome)
        self._conclude(started.attempt, "call", outcome.of_test)
        self.raise_finding("call")

    def teardown(self, nextitem: pytest.Item | None) -> None:
        started = self._started
        if started is None:
            return
        attempt = started.attempt
        ruled = self._wait(attempt, Attempt.await_ruling)
        # With --setup-only there was no call phase, in which to report what came after the setup.
        unreported = None if self._findings else ruled.of_test
        if (unreported or ruled.of_teardown) and self._wants_debugger():
            outcome = attempt.tear_down()
        else:
            # The ranks were told of the next item as they started. pytest may since have stopped.
            outcome = self._starter.finish(started, self.item, nextitem and self._nextitem)
        self._conclude(attempt, "teardown", unreported or outcome.of_teardown)

    def report(self, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        report = super().report(call)
        if report and call.when == "call":
            sweeping.add_tally(report, self.item.config, self._series)
            if self._series.has_blocks:
                report.duration = call.duration
        return report

    def _new_series(self) -> Sweep:
        # Only thread ranks take their order from the seed.
        schedules = self._options.schedules if self.plan.backend.shares_process else 1
        return Sweep(Schedules(self._options.seed, schedules), self._options.fault)

    def _choose_next(self, started: ItemAttempt, outcome: Outcome) -> Variation | None:
        if outcome.injected.blocks:
            self._fresh = True
            if started.earlier_tests:  # too late to keep them from it, so it does not count
                return self._variation
        return self._series.after(outcome)

    def _end_sweep(self, outcome: Outcome) -> Outcome:
        sweeping.show(self.item.config, "")
        outcome = self._series.conclude(outcome)
        doubt = self._series.doubt(outcome)
        if doubt:
            line = (self.item.location[1] or 0) + 1
            warned = Warned(doubt, ("builtins", "RuntimeWarning"), str(self.item.path), line)
            self._remarks.append((0, warned))
        remarks.pass_on(self.item, self._remarks)
        if self._variation.injection and self._variation.injection.restarts:
            for stream, ranks, text in self._last_words:
                self.item.add_report_section(f"{ranks} before the restart", stream, text)
        return outcome

    def _circumstances(self, started: ItemAttempt) -> str:
        story = self._series.story
        if self._folder:
            story = story.replace(f"{shared_folder(self._folder)}/", "")
        return paragraphs(story, super()._circumstances(started))

    def _start(self, variation: Variation) -> ItemAttempt:
        __tracebackhide__ = True
        if not (variation.injection and variation.injection.restarts):
            if self._folder and self._series.has_blocks:
                sweeping.remove_folders(self._folder, self.plan.size)
            self._folder = self._starter.new_folder(self.item)
        if self._series.has_blocks:
            sweeping.show(self.item.config, self._series.progress)
        nextitem = self._nextitem if self._options.reuse and not self._fresh else None
        task = RunItem(
            address_of(self.item),
            self.item.location,
            keep_for=address_of(nextitem) if nextitem else None,
            once=self._once_values,
            folder=self._folder,
            no_shared_folder=self._starter.source.no_shared_folder,
        )
        self._variation, self._fault = variation, self._series.target
        job = Job(task, variation.seed, injection=variation.injection)
        self._started = self._starter.start(
            self.item, self.plan, job, self._wide_values, self._fresh
        )
        return self._started

    def _finish_before_another(self, started: ItemAttempt) -> bool:
        """Returns False if ending the ranks showed a fault, which the teardown then reports."""
        ruled = started.attempt.outcome
        if (
            self._starter.finish(started, self.item, self._nextitem).of_teardown
            != ruled.of_teardown
        ):
            return False
        output = started.attempt.output.take()
        if ruled.injected.died:  # else only the deciding attempt's output is reported
            self._last_words = output
        elif self._fault is None:
            said = started.attempt.take_remarks()
            self._remarks = [each for each in said if not isinstance(each[1], SubtestEnded)]
        return True
