"""The least that a new thread rank can cost: its test in plain pytest, a thread and a group.

The groups are torch's fake ones, so a call does nothing.
"""

import gc
import os
import threading

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.subjects.programs import perform


@pytest.fixture(scope="session")
def rank():
    gc.freeze()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    return 0


@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test(rank, number):
    thread = threading.Thread()
    thread.start()
    dist.new_group()
    perform(rank)
    thread.join()
