import sys


def test_imports_no_torch():
    assert "torch" not in sys.modules
