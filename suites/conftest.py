import pytest


@pytest.fixture
def on_the_gpu(request):
    """In a ranked test on cuda, tensors that name no device are made on `rank_device`."""
    device = request.node.get_closest_marker("ranks") and request.getfixturevalue("rank_device")
    if device and device.type == "cuda":
        with device:
            yield
    else:
        yield


@pytest.fixture
def one_thread():
    """As in a rank. Waking OpenMP for a few elements takes milliseconds on busy cores."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
