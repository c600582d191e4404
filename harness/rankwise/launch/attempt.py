"""One go at running a job on a crew, from its start until the ranks are ended or handed on.

The marker, adoption and `run` all run their ranks through it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rankwise.launch import snapshots
from rankwise.launch.clock import REAL_CLOCK, Clock
from rankwise.launch.crew import Crew
from rankwise.launch.init_advice import with_init_advice
from rankwise.launch.outcome import Finding, Outcome
from rankwise.launch.settings import Check
from rankwise.launch.supervisor import Audience, Remarks, Supervisor
from rankwise.rank.messages import Job
from rankwise.rank.snapshots import Snapshot
from rankwise.verdict.verdicts import Verdict

# Takes over a crew whose ranks have all finished, and returns any fault that it meets in that.
HandOver = Callable[[Outcome], Verdict | None]


class Attempt:
    """Making one starts the job. It then owns the crew, until `finish` or `abandon`."""

    def __init__(
        self,
        crew: Crew,
        job: Job,
        timeout: float,
        check: Check,
        audience: Audience,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        self.output = audience.output
        self._crew: Crew | None = crew
        self._init = crew.layout.init
        self._trace = audience.trace
        self._supervisor = Supervisor(crew, timeout, bool(check), audience, clock)
        self._outcome: Outcome | None = None  # from the ruling on
        self._torn_down = False
        try:
            trace = audience.trace is not None
            crew.begin(job._replace(trace=trace, strict=check == "strict", checked=bool(check)))
        except BaseException:
            self.abandon()
            raise

    @property
    def outcome(self) -> Outcome:
        return self._outcome or self._latest_outcome()

    def await_setup(self) -> Outcome:
        """Wait until every rank has been set up, or there is a ruling."""
        self._supervisor.await_setup()
        return self.outcome

    def await_ruling(self) -> Outcome:
        """Ranks that failed or skipped then still hold, so that a debugger can look at them."""
        if self._outcome is None:
            self._supervisor.await_ruling()
            self._outcome = self._with_snapshots_compared(self._latest_outcome())
        return self._outcome

    def time_out(self) -> Outcome:
        """Rule now, with every rank's stack."""
        self._supervisor.time_out()
        return self.await_ruling()

    def tear_down(self, briefly: bool = False) -> Outcome:
        """Let the ranks that a failure or a skip cut short run their teardown.

        `briefly` gives them only a few seconds, however long the timeout is.
        """
        outcome = self.await_ruling()
        if outcome.of_test and self._crew and not self._torn_down:
            self._torn_down = True
            fault = self._supervisor.clean_up(briefly)
            later = self._supervisor.outcome()
            outcome = replace(outcome, ends=later.ends, all_finished=later.all_finished)
            self._outcome = outcome = outcome.with_teardown_fault(fault)
        return outcome

    def finish(self, hand_over: HandOver | None = None) -> Outcome:
        """See the attempt to its end. The crew is ended, unless it can be handed over."""
        try:
            outcome = self.tear_down()
            if hand_over and self._crew and outcome.all_finished:
                self._crew = None
                self._outcome = outcome = outcome.with_teardown_fault(hand_over(outcome))
            return outcome
        finally:
            self.abandon()

    def abandon(self) -> None:
        """End the ranks, wherever they are. It may be called again, and after `finish`."""
        crew, self._crew = self._crew, None
        if crew:
            crew.end()
        if self._trace:
            self._trace.close()

    def take_remarks(self) -> Remarks:
        """What ranks have remarked since the last call."""
        remarks, self._supervisor.remarks = self._supervisor.remarks, []
        return remarks

    def rank_to_debug(self, blamed: Sequence[int]) -> int | None:
        return self._supervisor.rank_to_debug(blamed) if self._crew else None

    def debug(self, rank: int) -> bool:
        """Open a debugger in a rank, until the user leaves it. Returns whether they quit."""
        return self._supervisor.debug(rank)

    def _latest_outcome(self) -> Outcome:
        outcome = self._supervisor.outcome()
        return with_init_advice(outcome) if self._init else outcome

    def _with_snapshots_compared(self, outcome: Outcome) -> Outcome:
        if outcome.of_test:
            return outcome
        remarks = self._supervisor.remarks
        seen = [(rank, remark) for rank, remark in remarks if isinstance(remark, Snapshot)]
        verdict = snapshots.ranks_disagree(seen)
        return replace(outcome, of_test=Finding.of(verdict)) if verdict else outcome
