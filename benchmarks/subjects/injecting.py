import os

import pytest

import rankwise
from benchmarks.subjects.programs import RANKS, all_reduce, perform

CALLS = 5  # each is a point on every rank


@pytest.mark.ranks(RANKS)
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test(rank, number):
    perform(rank)
    with rankwise.inject("kill"):
        for _ in range(CALLS):
            all_reduce(rank)
