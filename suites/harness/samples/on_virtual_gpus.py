"""What a session with `--rank-virtual-gpus=2` makes of each kind of test."""

import contextlib
import multiprocessing

import pytest
import torch
import torch.distributed as dist

import rankwise

ranks = pytest.mark.ranks


def race():
    tensor = torch.zeros(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.add_(1)


@ranks(2, backend=["nccl", "threads"], device="cuda")
@pytest.mark.parametrize("block", [contextlib.nullcontext, rankwise.unchecked])
def test_race(rank, block):
    with block():
        if rank == 1:
            race()


@ranks(1, backend="nccl", check=False)
def test_race_without_checks():
    race()


@ranks(1, backend="nccl")
@pytest.mark.xfail
def test_race_under_xfail():
    race()
    raise AssertionError


@ranks(2, backend="nccl")
def test_a_call_is_left_on_the_device(rank):
    dist.all_reduce(tensor := torch.ones(2, device="cuda"))
    if rank == 0:
        dist.all_reduce(tensor)


@ranks(2, backend="nccl", check=False)
def test_a_call_fails_after_the_test_has_returned(rank):
    dist.all_reduce(torch.ones(2 + rank, device="cuda"))


@ranks(2, backend=["nccl", "threads"], device="cuda")
def test_each_rank_has_its_gpu_and_its_bytes(rank, rank_device):
    before = rankwise.device_memory().current
    held = torch.ones(128 * (rank + 1), device="cuda")
    dist.barrier()
    assert held.device == rank_device == torch.device("cuda", rank)
    assert rankwise.device_memory().current - before == held.nbytes


@ranks(3, backend="nccl")
def test_too_few():
    raise AssertionError


@ranks(1, backend="nccl-only", start="spawn")
def test_a_new_interpreter():
    dist.all_reduce(torch.ones(2, device="cuda"))


def test_a_spawned_child_of_an_ordinary_test():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(eval, ["__import__('torch').cuda.device_count()"]) == 2


def test_dynamo_can_be_reset():
    torch.compiler.reset()
    from torch._inductor.cudagraph_trees import cudagraphify

    assert callable(cudagraphify)


@pytest.mark.ranks(2, backend=["nccl", "threads"], device="sim")
def test_sim_takes_their_place(rank_device):
    tensor = torch.ones(4, device=rank_device)
    dist.all_reduce(tensor)
    assert (tensor[0].item(), rankwise.device_memory().current) == (2, 16)
    assert not torch.cuda.is_available()
    with pytest.raises(RuntimeError, match="on sim has no virtual GPUs"):
        torch.cuda.current_device()
