"""Fails a test's setup on behalf of ranks that could not be started.

Were their process to exit, the report would be of a crash, with the cause buried in its output.
"""

from collections.abc import Callable, Sequence

from rankwise.rank.frames import describe
from rankwise.rank.messages import Aside
from rankwise.verdict.events import Finished, PhaseEnded


def refuse_job(
    ranks: Sequence[int],
    error: Exception,
    send: Callable[[Aside], None],
    hold: Callable[[], object],
) -> None:
    """Say for each rank what one says whose setup has failed. `hold` waits for their release."""
    summary, traceback = describe(error)
    for rank in ranks:
        send(Aside(rank, PhaseEnded("setup", "failed", summary, traceback)))
    hold()
    for rank in ranks:
        send(Aside(rank, PhaseEnded("teardown", "passed")))
        send(Aside(rank, Finished(reusable=False)))
