"""Deadlocks that streams make, and the one that only virtual GPUs make."""

import pytest
import torch
import torch.distributed as dist

import rankwise
from suites.gpus.test_nccl_order import full, only_virtual, run, start

BACKENDS = ["nccl-only", pytest.param("threads", marks=only_virtual)]


def connected():
    """A first call holds the host until its peers make theirs."""
    rank = start()
    dist.all_reduce(full(1))
    (dist.send if rank else dist.recv)(full(1), 1 - rank)
    torch.cuda.synchronize()
    return rank


def by_wait_stream(receive):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        receive().wait()
    torch.cuda.current_stream().wait_stream(side)


def by_an_event(receive):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        receive().wait()
    event = torch.Event("cuda")
    event.record(side)
    event.wait(torch.accelerator.current_stream())


def by_block_current_stream(receive):
    receive().block_current_stream()


def by_a_future(receive):
    receive().get_future().wait()


def a_collective_behind_a_receive(wait, fixed):
    rank, box, tensor = connected(), full(1), full(1)
    torch.cuda.synchronize()
    if rank == 0:
        wait(lambda: dist.irecv(box, 1))
    elif fixed:
        dist.send(box, 0)
    dist.all_reduce(tensor)
    if rank == 1 and not fixed:
        dist.send(box, 0)
    assert tensor[0].item() == 2


@only_virtual  # real GPUs hang, and show the observer only the waits on a call's own work
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "wait", [by_wait_stream, by_an_event, by_block_current_stream, by_a_future]
)
def test_any_wait_of_a_stream_may_close_a_ring(wait, backend):
    run(a_collective_behind_a_receive, wait, True, backend=backend)
    with pytest.raises(rankwise.RankFailure, match="CUDA streams of ranks 0-1 wait") as failure:
        run(a_collective_behind_a_receive, wait, False, backend=backend, timeout=10)
    assert failure.value.kind == "deadlock"


def the_sender_waits_for_the_receivers_host(use):
    rank, box = connected(), full(1)
    if rank == 0:
        dist.recv(box, 1)
        use(box)
    dist.new_group(backend="gloo")
    if rank == 1:
        dist.send(box, 0)


def doubled(box):
    return box * 2


@only_virtual  # a real GPU's host runs on after the kernel
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", [doubled, torch.Tensor.tolist, torch.Tensor.nonzero])
def test_a_deadlock_says_if_a_real_host_would_not_wait(use, backend):
    with pytest.raises(rankwise.RankFailure) as failure:
        run(the_sender_waits_for_the_receivers_host, use, backend=backend)
    report = str(failure.value)
    assert failure.value.kind == "deadlock"
    assert ("A real GPU's host would run on" in report) == (use is doubled), report
    assert ("return box * 2" in report) == (use is doubled), report
