import pytest
import torch
import torch.distributed as dist


@pytest.fixture
def rank_device(rank_device):
    """Gloo has no CUDA form of the all-gather that DTensor uses. `suites/gpus` has DDP on it."""
    on_gloo = rank_device.type == "cuda" and dist.get_backend() == "gloo"
    return torch.device("cpu") if on_gloo else rank_device
