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
