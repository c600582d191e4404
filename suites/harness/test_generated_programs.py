"""Generated programs pass, and with one call altered, its rank is blamed."""

import os

import pytest

from suites.harness import generated
from suites.harness.sessions import run_sample

WAYS = [(backend, ranks) for backend in ("gloo", "threads") for ranks in ("fresh", "reused")]
# `tox -e soak` sets RANKWISE_SOAK, for 2,000 programs in all.
SESSIONS, PROGRAMS = (10, 50) if os.environ.get("RANKWISE_SOAK") else (1, 8)


@pytest.mark.parametrize(("backend", "ranks"), WAYS)
@pytest.mark.parametrize("part", range(SESSIONS))
def test_a_program_passes_until_one_call_is_altered(tmp_path_factory, backend, ranks, part):
    first = WAYS.index((backend, ranks)) * 1000 + part * PROGRAMS
    options = ["--tb=short", *["--rank-reuse"] * (ranks == "reused")]
    seeds = f"{first}:{first + PROGRAMS}"
    session = run_sample(tmp_path_factory, "generating", *options, BACKEND=backend, SEEDS=seeds)
    wrong = []
    for seed in range(first, first + PROGRAMS):
        program = generated.draw(seed, on_processes=backend != "threads")
        valid = session[f"test_valid_{seed}[{backend}-{program.size}ranks]"]
        mutant = session[f"test_mutant_{seed}[{backend}-{program.size}ranks]"]
        if valid.outcome != "passed":
            wrong.append(f"false alarm in {program}\n{valid.text}")
        if mutant.verdict != program.verdict:
            wrong.append(f"{mutant.verdict} for the mutant of {program}\n{mutant.text}")
    assert not wrong, "\n\n".join(wrong)
