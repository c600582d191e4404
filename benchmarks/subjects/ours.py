import os

import pytest

from benchmarks.subjects.programs import RANKS, perform


@pytest.mark.ranks(RANKS)
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test(rank, number):
    perform(rank)
