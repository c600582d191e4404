import time

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, timeout=3)


def test_fails(rank):
    secret = f"failed on {rank}"
    assert rank == 0, len(secret)
    dist.barrier()


def test_mismatch(rank):
    secret = f"waiting on {rank}"
    dist.recv(torch.ones(len(secret)), 1 - rank)


def test_stops(rank):
    secret = f"stopped on {rank}"
    breakpoint()
    dist.barrier()
    time.sleep(0.01 * len(secret))


@pytest.mark.ranks(1)
def test_after():
    dist.barrier()


def test_is_quit():
    dist.breakpoint(1)
    breakpoint()
    dist.barrier()


def test_never_runs():
    dist.barrier()
