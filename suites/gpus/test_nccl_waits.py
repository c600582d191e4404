"""Deadlocks that streams make, and a host that runs on while its kernels wait for a call."""

import copy
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.devices import virtual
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
    hosts = dist.new_group(backend="gloo")
    use(full(3))  # On a real GPU, loading a kernel or growing the allocator's pool may synchronise.
    torch.cuda.synchronize()
    torch.manual_seed(0)
    if rank == 0:
        dist.recv(box, 1)
        early = use(box)
    dist.barrier(hosts)
    if rank == 1:
        dist.send(full(3), 0)
        return
    torch.cuda.synchronize()
    torch.manual_seed(0)
    expected = use(full(3))
    torch.cuda.synchronize()
    torch.testing.assert_close(early, expected, rtol=0, atol=0)


def in_place(box):
    other = full(2)
    product = box * other
    other.zero_()  # the product must not see this
    return box.add_(product).mul_(0.5), other


def with_a_number_that_changes(box):
    number = torch.tensor(2.0)
    product = box * number
    number.zero_()
    return product


def with_random_numbers(box):
    return torch.nn.functional.dropout(box.expand(8, 4)), torch.rand(3, device="cuda")


def through_pinned_memory(box):
    pinned = torch.zeros(4, pin_memory=True).copy_(box, non_blocking=True)
    return pinned, pinned.to("cuda", non_blocking=True) + 1


def into_shared_memory(box):
    """As a checkpoint is staged."""
    shared, runtime = torch.zeros(4).share_memory_(), torch.cuda.cudart()
    runtime.cudaHostRegister(shared.data_ptr(), shared.nbytes, 1)
    weakref.finalize(shared, runtime.cudaHostUnregister, shared.data_ptr())
    assert shared.copy_(box, non_blocking=True).is_shared()
    return shared


def with_an_empty_view(box):
    box[4:].zero_()
    return box.neg()


def after_its_storage_is_freed(box):
    doubled = box * 2
    total = doubled.sum()
    doubled.untyped_storage().resize_(0)
    return total


def before_its_argument_grows(box):
    other = full(2)
    product = box * other
    other.resize_(1000).zero_()
    return product


def in_many_views(box):
    """Were each to wait by itself, they would outlast the test's timeout."""
    return [box[index % 4].neg() for index in range(200)]


def in_half_precision(box):
    with torch.autocast("cuda"):
        return box.half().softmax(0)


def a_training_step(box):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8, device="cuda"), torch.nn.LayerNorm(8, device="cuda"), torch.nn.GELU()
    )
    before = copy.deepcopy(model.state_dict())
    model(box).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return before, model.state_dict()


USES = [
    in_place,
    with_a_number_that_changes,
    with_random_numbers,
    through_pinned_memory,
    into_shared_memory,
    with_an_empty_view,
    after_its_storage_is_freed,
    before_its_argument_grows,
    in_many_views,
    in_half_precision,
    a_training_step,
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", USES)
def test_the_host_runs_on_while_kernels_wait_for_a_call(use, backend):
    run(the_sender_waits_for_the_receivers_host, use, backend=backend)


def a_reply_behind_a_kernel():
    """The host that queued the reply waits for its receiver."""
    rank, box = connected(), full(1)
    hosts = dist.new_group(backend="gloo")
    full(1) * 2
    torch.cuda.synchronize()
    if rank == 0:
        dist.recv(box, 1)
        dist.send(box * 2, 1)
    dist.barrier(hosts)
    if rank == 1:
        dist.send(full(3), 0)
        dist.recv(box, 0)
        assert box.tolist() == [6] * 4
    dist.barrier(hosts)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_call_waits_for_the_kernel_that_fills_it(backend):
    run(a_reply_behind_a_kernel, backend=backend)


def an_index_arrives_out_of_range():
    rank, index = connected(), full(0).long()
    hosts = dist.new_group(backend="gloo")
    if rank == 0:
        dist.recv(index, 1)
        full(1).index_select(0, index)
    dist.barrier(hosts)
    if rank == 1:
        dist.send(index + 9, 0)


@only_virtual  # a real GPU has a device-side assertion
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_kernel_that_fails_later_fails_the_test(backend):
    with pytest.raises(rankwise.RankFailure, match="index_select failed after the host") as failure:
        run(an_index_arrives_out_of_range, backend=backend)
    assert failure.value.kind == "error"


def a_slow_sender(use):
    rank, box = connected(), full(1)
    if rank == 1:
        time.sleep(0.7)  # longer than a kernel is waited for
        dist.send(full(3), 0)
        return
    dist.recv(box, 1)
    use(box)


def an_empty_out_is_grown(box):
    other = full(2)
    product = box * other
    torch.neg(full(1), out=other.resize_(0))
    assert product.tolist() == [6] * 4


def a_pinned_buffer_is_used_twice(box):
    pinned = torch.zeros(4, pin_memory=True)
    first = pinned.copy_(box, non_blocking=True).to("cuda", non_blocking=True)
    time.sleep(0.7)  # the values arrive, and the host does not synchronise
    second = pinned.copy_(box * 2, non_blocking=True).to("cuda", non_blocking=True)
    assert (first + second).tolist() == [9] * 4


@pytest.mark.parametrize("use", [an_empty_out_is_grown, a_pinned_buffer_is_used_twice])
def test_a_queued_kernel_keeps_its_place_in_the_stream(use):
    run(a_slow_sender, use, backend="threads" if virtual.installed() else "nccl-only")


def a_pinned_buffer_is_refilled(box):
    pinned = torch.zeros(4, pin_memory=True)
    array = pinned.numpy()
    box.copy_(pinned, non_blocking=True)
    array[:] = 7
    pinned.to("cuda", non_blocking=True)


@only_virtual
def test_the_source_of_a_queued_upload_may_not_be_refilled():
    with pytest.raises(rankwise.RankFailure) as failure:
        run(a_slow_sender, a_pinned_buffer_is_refilled, backend="threads")
    assert failure.value.kind == "race"


def the_group_is_aborted():
    rank, box = connected(), full(1)
    hosts = dist.new_group(backend="gloo")
    if rank == 0:
        dist.recv(box, 1)
        box.add_(1)
    dist.barrier(hosts)
    dist.group.WORLD.abort()
    torch.cuda.synchronize()
    return (full(1) * 2).tolist()


def test_the_gpu_goes_on_once_the_call_before_a_kernel_is_aborted():
    assert run(the_group_is_aborted, check=False) == [[2] * 4] * 2


def the_call_fails_and_its_group_goes():
    rank, box = connected(), full(1)
    if rank == 1:
        time.sleep(0.7)
        with pytest.raises(dist.DistBackendError):
            dist.isend(torch.ones(5, device="cuda"), 0).wait(timedelta(seconds=30))
        return
    dist.recv(box, 1)
    result = box + 1
    time.sleep(0.7)
    dist.destroy_process_group()
    result.tolist()


@only_virtual  # real GPUs hang, or give wrong values
def test_a_kernel_whose_call_failed_gives_no_values():
    with pytest.raises(rankwise.RankFailure, match="Ranks disagree"):
        run(the_call_fails_and_its_group_goes, backend="threads", check=False)


def read_later(box):
    return (box * 2).tolist()


def on_another_gpu(box):
    return box.to("cuda:1")


@only_virtual  # a real GPU hangs, or runs on
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("use", [read_later, torch.Tensor.nonzero, on_another_gpu])
def test_a_deadlock_says_if_a_real_host_would_not_wait(use, backend):
    with pytest.raises(rankwise.RankFailure) as failure:
        run(the_sender_waits_for_the_receivers_host, use, backend=backend)
    report = str(failure.value)
    assert failure.value.kind == "deadlock"
    assert ("A real GPU's host would run on" in report) == (use is on_another_gpu), report
    assert ('return box.to("cuda:1")' in report) == (use is on_another_gpu), report
