"""Each kind of failure: whom it blames, and its text."""

from rankwise.verdict.verdicts.deadlocks import abandoned, cycle, ring
from rankwise.verdict.verdicts.errors import crash, error
from rankwise.verdict.verdicts.hangs import stall, timeout
from rankwise.verdict.verdicts.mismatches import mismatch
from rankwise.verdict.verdicts.races import race
from rankwise.verdict.verdicts.strict import crossed, drift, with_parting
from rankwise.verdict.verdicts.verdict import Kind, Verdict

__all__ = [
    "Kind",
    "Verdict",
    "abandoned",
    "crash",
    "crossed",
    "cycle",
    "drift",
    "error",
    "mismatch",
    "race",
    "ring",
    "stall",
    "timeout",
    "with_parting",
]
