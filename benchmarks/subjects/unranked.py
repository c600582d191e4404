import os

import pytest


@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test(number):
    assert number >= 0
