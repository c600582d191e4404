"""Runs a function's sweep of injected faults, with no pytest to show it."""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from rankwise.launch.attempt import Attempt
from rankwise.launch.outcome import Outcome
from rankwise.launch.progress_line import show_progress
from rankwise.launch.series import Schedules, Variation
from rankwise.launch.supervisor import Remarks
from rankwise.launch.sweep import Sweep
from rankwise.verdict.injected import Target


class Swept(NamedTuple):
    """What came of all the attempts. Without a block of `inject`, there is only one."""

    outcome: Outcome
    remarks: Remarks  # of the attempt that had no fault
    story: str  # of the fault behind the outcome, if any
    target: Target | None  # where that fault was


def sweep_function(
    run_attempt: Callable[[Variation], Attempt], seed: int, name: str, replay: Target | None = None
) -> Swept:
    """`run_attempt` sees one attempt to its end."""
    __tracebackhide__ = True
    sweep = Sweep(Schedules(seed, 1), replay)
    attempt = run_attempt(sweep.first())
    remarks = attempt.take_remarks()
    following = sweep.after(attempt.outcome)
    while following:
        show_progress(sys.stderr, sweep.progress)
        attempt = run_attempt(following)
        show_progress(sys.stderr, "")
        following = sweep.after(attempt.outcome)
    outcome = sweep.conclude(attempt.outcome)
    if sweep.tally:
        print(f"rankwise: {name} {sweep.tally}.", file=sys.stderr)
    elif replay and outcome.passed:
        print(f"rankwise: --fault did nothing, as {name} ran no inject() block.", file=sys.stderr)
    doubt = sweep.doubt(outcome)
    if doubt:
        warnings.warn(doubt, RuntimeWarning, stacklevel=4)  # at the caller of `run`
    return Swept(outcome, remarks, sweep.story, sweep.target)
