"""How gloo orders calls on cuda tensors. Thread ranks follow it, unless a group is NCCL's alone.

Each faulty program has a twin with the fix. Only virtual GPUs can give the fault its verdict.
"""

import copy

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.devices import virtual
from suites.gpus import test_nccl_training as training
from suites.gpus.test_nccl_order import full, run


def a_result_is_read_before_the_wait(fixed):
    work = dist.all_reduce(tensor := full(1), async_op=True)
    if fixed:
        work.wait()
    doubled = tensor * 2
    work.wait()
    assert doubled.tolist() == [4] * 4


def an_input_is_overwritten_before_the_wait(fixed):
    parts, part = [full(0), full(0)], full(1)
    work = dist.all_gather(parts, part, async_op=True)
    assert part.sum().item() == 4  # Reading it is no fault.
    if fixed:
        work.wait()
    part.zero_()
    work.wait()


def only_a_later_call_is_waited_for(fixed):
    first = dist.broadcast(tensor := full(dist.get_rank()), 1, async_op=True)
    second = dist.all_reduce(full(1), async_op=True)
    (first if fixed else second).wait()
    total = tensor.sum()
    first.wait()
    second.wait()
    assert total.item() == 4


def a_side_stream_fills_the_input(fixed):
    tensor, side = full(0), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        tensor.fill_(1)
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    assert tensor.tolist() == [2] * 4


def the_source_of_an_upload_is_received_into(fixed):
    source = torch.ones(4).pin_memory()
    source.cuda(non_blocking=True)
    dist.all_gather([torch.empty(4), torch.empty(4)], source)  # Sending it is no fault.
    if fixed:
        torch.cuda.synchronize()
    dist.broadcast(source, 0)


FAULTS = [
    (a_result_is_read_before_the_wait, (0, 1), "work.wait() on the default stream"),
    (an_input_is_overwritten_before_the_wait, (0, 1), "while all_gather may still read it"),
    (only_a_later_call_is_waited_for, (0,), "while broadcast may still write it"),
    (a_side_stream_fills_the_input, (0, 1), ".wait_stream(side)"),
    (the_source_of_an_upload_is_received_into, (1,), "dist.broadcast(source, 0)"),
]
on_gloo = pytest.mark.ranks(2, backend=["gloo", "threads"], only=True)


@on_gloo
def test_the_twins_pass():
    for program, _, _ in FAULTS:
        program(fixed=True)


@pytest.mark.skipif(not virtual.installed(), reason="only virtual GPUs see a race")
@pytest.mark.parametrize("backend", ["gloo", "threads"])
@pytest.mark.parametrize(
    ("program", "ranks", "words"), FAULTS, ids=[row[0].__name__ for row in FAULTS]
)
def test_a_fault_is_a_race(program, ranks, words, backend):
    with pytest.raises(rankwise.RankFailure) as failure:
        run(program, False, backend=backend, init=True)
    found = failure.value
    assert (found.kind, found.blamed, words in str(found)) == ("race", ranks, True), str(found)


def poll(work, tensor):
    while not work.is_completed():
        pass


@on_gloo
def test_every_way_to_learn_that_a_call_is_over():
    for learn in (
        poll,
        lambda work, tensor: work.get_future().wait(),
        lambda work, tensor: work.get_future().then(lambda _: tensor.mul_(1)).wait(),
        lambda work, tensor: torch.futures.wait_all([work.get_future()]),
        lambda work, tensor: work.block_current_stream(),
        lambda work, tensor: dist.barrier(),
    ):
        work = dist.all_reduce(tensor := full(1), async_op=True)
        learn(work, tensor)
        assert tensor.tolist() == [2] * 4
        work.wait()


@on_gloo
@pytest.mark.filterwarnings("ignore:.*never waited for")
def test_a_work_may_be_waited_for_through_its_tensor():
    work = dist.all_reduce(tensor := full(1), async_op=True)
    torch._C._distributed_c10d._register_work(tensor, work)
    assert torch.ops._c10d_functional.wait_tensor(tensor).tolist() == [2] * 4


@on_gloo
def test_many_calls_may_be_under_way_and_their_inputs_freed():
    wholes, works = [torch.empty(8, device="cuda") for _ in range(40)], []
    for value, whole in enumerate(wholes):
        works.append(dist.all_gather(list(whole.chunk(2)), part := full(value), async_op=True))
        part.untyped_storage().resize_(0)
    for work in works:
        work.wait()
    assert [whole.tolist() for whole in wholes] == [[value] * 8 for value in range(40)]


@on_gloo
@pytest.mark.parametrize(
    "wrap", [training.ddp, training.ddp_with_a_hook, training.fsdp1_with_offload, training.fsdp2]
)
def test_training_gets_no_verdict(wrap, rank, world_size):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    reference, rows = training.model_and_rows(world_size)
    actual = training.train(wrap(copy.deepcopy(reference)), rows[rank].cuda())
    torch.testing.assert_close(actual, training.train(reference, rows)[rank])
