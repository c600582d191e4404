"""How one all-reduce test grows with its thread ranks."""

import statistics

from benchmarks.stopwatch import time_pytest
from benchmarks.table import duration

SIZES, ROUNDS = (1, 100, 1000, 1024), 3


def measure(ranks):
    options = {"program": "weighed_all_reduce", "tests": 2, "ranks": ranks}
    timing = time_pytest("ours", "--rank-backend=threads", **options)
    return timing.one_more_test, max(timing.times_of("kB")) / 1024


def main():
    print("| Thread ranks | One more test | Peak memory of their process |\n|---|---|---|")
    for ranks in SIZES:
        rounds = [measure(ranks) for _ in range(ROUNDS)]
        seconds, megabytes = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {ranks:,} | {duration(seconds)} | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
