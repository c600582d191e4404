"""Tests that start their own ranks, on cuda and nccl."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def in_world(rank, store, body):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    body(rank)
    torch.cuda.synchronize()
    dist.destroy_process_group()


def total(rank):
    value = torch.tensor(rank + 1, device="cuda")
    dist.all_reduce(value)
    assert value.item() == 3


def dtypes_differ(rank):
    dist.all_reduce(torch.ones(4, dtype=(torch.float32, torch.int32)[rank], device="cuda"))


def both_receive(rank):
    dist.recv(torch.ones(1, device="cuda"), 1 - rank)


def reads_too_early(rank):
    value = torch.ones(4, device="cuda")
    work = dist.all_reduce(value, async_op=True)
    value.sum()
    work.wait()


@pytest.mark.parametrize("body", [total, dtypes_differ, both_receive, reads_too_early])
def test_it(body, tmp_path):
    mp.spawn(in_world, (tmp_path / "store", body), 2)
