import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """`repeat_interleave` wakes OpenMP for a few ids, which takes milliseconds on busy cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
