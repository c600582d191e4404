"""Tests that pass under some orders of the ranks, or at some sizes."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, backend="threads")


def test_missing_barrier(rank, shared_tmp_path):
    dist.barrier()
    if rank == 0:
        (shared_tmp_path / "file").write_text("written")
    else:
        assert (shared_tmp_path / "file").read_text() == "written"


def test_with_the_barrier(rank, shared_tmp_path):
    if rank == 0:
        (shared_tmp_path / "file").write_text("written")
    dist.barrier()
    assert (shared_tmp_path / "file").read_text() == "written"


def test_read_before_wait(world_size):
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    seen = total.item()
    work.wait()
    assert seen == world_size


@pytest.mark.ranks(1, 2, 3, 4, 5, backend="threads")
def test_mean(rank, world_size):
    share = torch.arange(8.0).tensor_split(world_size)[rank].mean()
    dist.all_reduce(share)
    assert (share / world_size).item() == 3.5
