"""Tests that end while their ranks hang. Python joins those as it exits."""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")


def hang(rank, size, store, ready):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    dist.barrier()
    ready.wait()
    if rank == 2:
        os._exit(3)
    dist.recv(torch.ones(1), 1 - rank)


# The deadlock comes last, as it would be charged to a later test that waits for children.
@pytest.mark.parametrize("size", [3, 2], ids=["after_a_death", "deadlock"])
def test_it(size, tmp_path):
    ready = FORK.Barrier(size + 1)
    store = tmp_path / "store"
    ranks = [FORK.Process(target=hang, args=(rank, size, store, ready)) for rank in range(size)]
    for process in ranks:
        process.start()
    ready.wait()
    for process in ranks[2:]:
        process.join()
        assert process.exitcode == 3
