"""The DLRM example, which checks each of its stages against the unsharded model or the trainer."""

import pytest

from examples import dlrm


@pytest.mark.ranks(2)
def test_it_learns_and_sends_a_delta():
    losses, sent = dlrm.main()
    assert losses[-1] < losses[0] / 2
    assert sent > 0
