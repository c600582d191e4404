"""The run of an item that has the marker, or is a method of a `RankTestCase`."""

import pytest

from rankwise.launch.attempt import Attempt
from rankwise.launch.series import Schedules, Series, Variation
from rankwise.plugin import once
from rankwise.plugin.pytest_process.item_run import ItemRun
from rankwise.plugin.pytest_process.starter import ItemAttempt
from rankwise.plugin.tasks import RunItem, address_of
from rankwise.rank.messages import Job


class RankedRun(ItemRun):
    """The ranks run all three phases. The setup is the first attempt's; later ones are the call."""

    def setup(self) -> None:
        __tracebackhide__ = True
        self._start_over()
        self._once_values, self._wide_values = once.set_up(self.item)
        self._series = self._new_series()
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
            following = self._series.after(outcome)
            if following is None or not self._finish_before_another(started):
                break
            started = self._start(following)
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

    def _new_series(self) -> Series:
        # Only thread ranks take their order from the seed.
        schedules = self._options.schedules if self.plan.backend.shares_process else 1
        return Schedules(self._options.seed, schedules)

    def _start(self, variation: Variation) -> ItemAttempt:
        __tracebackhide__ = True
        nextitem = self._nextitem if self._options.reuse else None
        task = RunItem(
            address_of(self.item),
            keep_for=address_of(nextitem) if nextitem else None,
            once=self._once_values,
            folder=self._starter.new_folder(self.item),
            no_shared_folder=self._starter.source.no_shared_folder,
        )
        self._variation = variation
        job = Job(task, variation.seed)
        self._started = self._starter.start(self.item, self.plan, job, self._wide_values)
        return self._started

    def _finish_before_another(self, started: ItemAttempt) -> bool:
        """Returns False if ending the ranks showed a fault, which the teardown then reports."""
        ruled = started.attempt.outcome
        if (
            self._starter.finish(started, self.item, self._nextitem).of_teardown
            != ruled.of_teardown
        ):
            return False
        started.attempt.output.take()  # only the deciding attempt's output is reported
        return True
