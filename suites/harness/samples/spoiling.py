"""Tests that leave trouble behind on ranks that are reused."""

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="module")
def fails_at_the_end(rank):
    yield
    assert rank == 0


@pytest.mark.ranks(2, check=False)
def test_leaves_a_call(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True).get_future()


@pytest.mark.ranks(2)
def test_sum(fails_at_the_end):
    dist.all_reduce(total := torch.full((1,), 5.0))
    assert total.item() == 10


@pytest.mark.ranks(1)
def test_at_another_size():
    dist.barrier()
