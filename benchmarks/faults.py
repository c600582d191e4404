"""What each harness says of a fault at 2 ranks, and how long after it."""

from benchmarks.stopwatch import time_pytest
from benchmarks.subjects.programs import FAULTS
from benchmarks.table import duration

PATIENCE = 15
HARNESSES = {
    "rankwise, gloo": ("ours",),
    "rankwise, threads": ("ours", "--rank-backend=threads"),
    "MultiProcessTestCase": ("multi_process", "-p", "no:rankwise"),
    "MultiThreadedTestCase": ("multi_threaded", "-p", "no:rankwise"),
}


def reaction(fault, harness):
    timing = time_pytest(*harness, program=fault.__name__, patience=PATIENCE)
    at, outcome = next(event for event in timing.events if event[1] != "fault")
    if outcome == "hang":
        return f"**nothing in {PATIENCE} s**"
    if outcome.startswith("exit"):
        return f"**pytest ends: {outcome}**"
    if outcome in ("passed", "skipped"):
        return f"**{outcome}**"
    return f"{outcome}, {duration(at - min(timing.times_of('fault')))}"


def main():
    print(f"| Fault | {' | '.join(HARNESSES)} |\n{'|---' * (len(HARNESSES) + 1)}|")
    for fault in FAULTS:
        cells = [reaction(fault, harness) for harness in HARNESSES.values()]
        print(f"| {fault.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
