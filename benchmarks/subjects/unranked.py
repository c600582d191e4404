import os
import sys

import pytest


@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_imports_no_torch(number):
    assert "torch" not in sys.modules
