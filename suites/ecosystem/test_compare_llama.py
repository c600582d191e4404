"""The Llama example agrees with its reference, and its planted bug is located."""

import pytest

from examples.compare_llama import check

pytestmark = [pytest.mark.ranks(4), pytest.mark.filterwarnings("error:rankwise.compare")]


def test_it_agrees(rank_device):
    check(rank_device)


def test_the_bug_is_located(rank_device):
    with pytest.raises(AssertionError, match=r"layers\.2\.mlp\.down_proj left addends of a sum"):
        check(rank_device, bug=True)
