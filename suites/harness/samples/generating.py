"""Runs the generated programs of the seeds in SEEDS, and then each one's mutant."""

import os

import pytest

from suites.harness import generated

BACKEND = os.environ["BACKEND"]


def define(name, seed, mutant):
    program = generated.draw(seed, on_processes=BACKEND != "threads")

    @pytest.mark.ranks(program.size, backend=BACKEND, timeout=60)
    def test(shared_tmp_path):
        generated.perform(program, shared_tmp_path, mutant)

    globals()[f"test_{name}_{seed}"] = test


# Several valid ones in a row, so that under --rank-reuse both kinds meet ranks that were used.
first, end = map(int, os.environ["SEEDS"].split(":"))
for start in range(first, end, 4):
    seeds = range(start, min(start + 4, end))
    for seed in seeds:
        define("valid", seed, mutant=False)
    for seed in seeds:
        define("mutant", seed, mutant=True)
