"""The least that a thread rank can cost: its test in plain pytest, with nobody to wait for."""

import gc
import os

import pytest
import torch.distributed as dist

from benchmarks.subjects.programs import perform


@pytest.fixture(scope="session")
def rank():
    gc.freeze()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return 0


@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test(rank, number):
    perform(rank)
