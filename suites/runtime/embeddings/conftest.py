import pytest


@pytest.fixture(autouse=True)
def on_one_thread(one_thread):
    """`repeat_interleave` wakes OpenMP even for a few ids."""
