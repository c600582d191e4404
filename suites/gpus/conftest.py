"""The rules of CUDA, which hold on real GPUs and on virtual ones. With neither, nothing is collected."""

import pytest
import torch

from rankwise.devices import virtual

collect_ignore_glob = [] if torch.cuda.device_count() else ["test_*.py"]


@pytest.fixture
def races():
    """The races that virtual GPUs find in an unranked test. Any that it leaves here fail it."""
    found = []
    if virtual.installed():
        virtual.reset()
        virtual.report_races(found.append)
    yield found
    virtual.report_races(None)
    torch.cuda.set_device(0)
    torch.cuda.synchronize()
    assert found == []


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)
