"""How NCCL orders calls. Each faulty program has a twin with the fix, and gets a verdict without it.

The programs make their own groups, as scripts do. On thread ranks they run only on virtual GPUs.
"""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel

import rankwise
from rankwise.devices import virtual
from suites.gpus.backends import NCCL

only_virtual = pytest.mark.skipif(not virtual.installed(), reason="only virtual GPUs see this")


def start(bound=False, **options):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=rank if bound else None, **options)
    return rank


def full(value):
    return torch.full((4,), float(value), device="cuda")


def batch(*messages):
    (work,) = dist.batch_isend_irecv([dist.P2POp(*message) for message in messages])
    work.wait()


def swapped_tags(fixed):
    rank = start()
    boxes = {tag: full(0 if rank else tag) for tag in (1, 2)}
    for tag in (2, 1) if rank and not fixed else (1, 2):
        (dist.recv if rank else dist.send)(boxes[tag], 1 - rank, tag=tag)
    assert [boxes[tag][0].item() for tag in (1, 2)] == [1, 2]


def receive_then_send(fixed):
    rank = start()
    mine, theirs = full(rank), full(-1)
    if fixed:
        batch((dist.irecv, theirs, 1 - rank), (dist.isend, mine, 1 - rank))
    else:
        for work in (dist.irecv(theirs, 1 - rank), dist.isend(mine, 1 - rank)):
            work.wait()
    assert theirs[0].item() == 1 - rank


def a_message_across_a_collective(fixed):
    """With `device_id` the group has one queue, and without it the pair has its own."""
    rank = start(bound=not fixed)
    box, tensor = full(rank), full(1)
    for _ in range(2):
        (dist.recv if rank else dist.send)(box, 1 - rank)  # so that the pair has connected
        dist.all_reduce(tensor)
    works = [lambda: dist.all_reduce(tensor, async_op=True)]
    works.insert(rank, lambda: (dist.irecv if rank else dist.isend)(box, 1 - rank))
    for work in [launch() for launch in works]:
        work.wait()
    assert tensor[0].item() == 8


def a_ring_of_blocking_sends(fixed):
    rank = start()
    mine, theirs = full(rank), full(-1)
    for sending_first in (rank != 0, rank != 0 or not fixed):
        steps = [(dist.send, mine, (rank + 1) % 3), (dist.recv, theirs, (rank - 1) % 3)]
        for call, tensor, peer in steps if sending_first else reversed(steps):
            call(tensor, peer)
    assert theirs[0].item() == (rank - 1) % 3


def a_batch_comes_first(fixed):
    rank = start()
    if fixed:
        dist.barrier(device_ids=[rank])
    if rank < 2:
        batch((dist.irecv if rank else dist.isend, full(0), 1 - rank))


def a_batch_against_a_single_message(fixed):
    rank = start()
    dist.barrier(device_ids=[rank])
    if rank == 0:
        batch((dist.isend, full(0), 1))
    elif fixed:
        batch((dist.irecv, full(0), 0))
    else:
        dist.recv(full(0), 0)


def groups_in_opposite_orders(fixed):
    rank = start()
    groups = [dist.group.WORLD, dist.new_group()]
    for group in groups:
        dist.all_reduce(full(1), group=group)
    order = groups[::-1] if rank and not fixed else groups
    for work in [dist.all_reduce(full(1), group=group, async_op=True) for group in order]:
        work.wait()


def only_members_make_a_group(fixed):
    rank = start(bound=True)
    if fixed or rank < 2:
        dist.new_group([0, 1])


def one_rank_passes_an_empty_tensor(fixed):
    rank = start()
    dist.all_reduce(full(1))
    dist.all_reduce(full(1)[: 4 if fixed or rank else 0])
    dist.destroy_process_group()


def counts_differ(fixed):
    rank = start()
    dist.all_reduce(full(1).view(2, 2) if rank else full(1)[: 4 if fixed else 3])


def a_result_is_used_before_the_wait(fixed):
    start()
    work = dist.all_reduce(tensor := full(1), async_op=True)
    if fixed:
        work.wait()
    doubled = tensor * 2
    work.wait()
    return doubled.tolist()


def another_stream_waits(fixed):
    start()
    side, work = torch.cuda.Stream(), dist.all_reduce(tensor := full(1), async_op=True)
    with torch.cuda.stream(None if fixed else side):
        work.wait()
    tensor.zero_()


def a_storage_is_freed_before_the_wait(fixed):
    start()
    whole, part = torch.empty(8, device="cuda"), full(1)
    work = dist.all_gather_into_tensor(whole, part, async_op=True)
    if fixed:
        work.wait()
    part.untyped_storage().resize_(0)
    full(2)
    work.wait()


def fsdp1_is_changed_between_forward_and_backward(fixed):
    """Its backward never waits for the write-back. The twin writes back what was there."""
    start()
    inner = FullyShardedDataParallel(torch.nn.Linear(4, 4).cuda())
    model = FullyShardedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4).cuda(), inner))
    loss = model(full(1)).sum()
    with FullyShardedDataParallel.summon_full_params(model):
        inner.weight.data.mul_(1 if fixed else 2)
    loss.backward()


FAULTS = [
    (swapped_tags, 2, "mismatch", "NCCL ignores tags"),
    (receive_then_send, 2, "deadlock", "dist.batch_isend_irecv"),
    (a_message_across_a_collective, 2, "deadlock", "in the order of issue"),
    (a_ring_of_blocking_sends, 3, "deadlock", "buffers no send"),
    (a_batch_comes_first, 3, "deadlock", "rank 2 finished without joining NCCL's connect"),
    (a_batch_against_a_single_message, 2, "deadlock", "never meets one outside a batch"),
    (groups_in_opposite_orders, 2, "deadlock", "different groups in one order"),
    (only_members_make_a_group, 3, "deadlock", "members or not"),
    (
        one_rank_passes_an_empty_tensor,
        2,
        "deadlock",
        "rank 0 finished without joining collective #2",
    ),
    (counts_differ, 2, "mismatch", "float32[3]"),
    (a_result_is_used_before_the_wait, 2, "race", "doubled = tensor * 2"),
    (another_stream_waits, 2, "race", "work.wait() on the default stream"),
    (a_storage_is_freed_before_the_wait, 2, "race", "the memory of a freed one"),
    (fsdp1_is_changed_between_forward_and_backward, 2, "race", "summon_full_params(model)"),
]


def run(program, *arguments, ranks=2, backend="nccl-only", **options):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    options = {"init": False, "timeout": 60, "virtual_gpus": virtual.installed(), **options}
    return rankwise.run(program, *arguments, ranks=ranks, backend=backend, **options)


@pytest.mark.parametrize("backend", ["nccl-only", pytest.param("threads", marks=only_virtual)])
@pytest.mark.parametrize(
    ("program", "ranks", "kind", "words"), FAULTS, ids=[row[0].__name__ for row in FAULTS]
)
def test_a_fault_gets_its_verdict_and_its_twin_passes(program, ranks, kind, words, backend):
    run(program, True, ranks=ranks, backend=backend)
    if kind == "race" and not virtual.installed():
        return
    with pytest.raises(rankwise.RankFailure) as failure:
        run(program, False, ranks=ranks, backend=backend)
    assert (failure.value.kind, words in str(failure.value)) == (kind, True), str(failure.value)
    assert "test_nccl_order.py" in str(failure.value)


def with_a_short_timeout():
    rank = start(timeout=timedelta(seconds=5))
    dist.all_reduce(tensor := full(1))
    with rankwise.unchecked():
        works = [dist.irecv(tensor, 1 - rank), dist.isend(full(1), 1 - rank)]
        with pytest.raises(dist.DistBackendError, match="timeout"):
            works[1].wait(timedelta(seconds=0.2))


@only_virtual  # a real watchdog ends the process
@pytest.mark.parametrize("backend", ["nccl-only", "threads"])
def test_a_deadlock_is_real(backend):
    run(with_a_short_timeout, backend=backend)


nccl = pytest.mark.ranks(2, backend=NCCL, only=True)


@nccl
def test_tags_that_merely_differ_are_ignored(rank):
    tensor = full(rank)
    (dist.recv if rank else dist.send)(tensor, 1 - rank, tag=rank + 1)
    assert tensor[0].item() == 0


@nccl
def test_a_send_to_oneself_in_a_batch(rank):
    dist.all_reduce(full(1))
    batch((dist.isend, full(5), rank), (dist.irecv, box := full(0), rank))
    assert box[0].item() == 5
    with pytest.raises(dist.DistBackendError):
        batch((dist.isend, full(5), rank))


@nccl
def test_waiting_does_not_block_the_host(rank, shared_tmp_path):
    dist.all_reduce(tensor := full(1))
    torch.cuda.synchronize()
    while rank == 1 and not (shared_tmp_path / "went on").exists():
        time.sleep(0.01)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    dist.all_reduce(tensor)
    if rank == 0:
        assert work.get_future().done() and not work.is_completed()
        (shared_tmp_path / "went on").touch()
        while not (shared_tmp_path / "done").exists():  # the queue moves with no help from the host
            time.sleep(0.01)
    assert tensor[0].item() == 8
    (shared_tmp_path / "done").touch()


@nccl
@pytest.mark.parametrize("how", ["barrier", "async barrier", "timeout", "polling"])
def test_what_blocks_the_host(rank, shared_tmp_path, how):
    dist.all_reduce(tensor := full(1))
    if rank == 1:
        time.sleep(0.1)
        (shared_tmp_path / "arrived").touch()
    if how == "barrier":
        dist.barrier(device_ids=[rank])
    elif how == "async barrier":
        dist.barrier(device_ids=[rank], async_op=True).wait()
    elif how == "timeout":
        dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=60))
    else:
        work = dist.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
    assert (shared_tmp_path / "arrived").exists()


@nccl
def test_a_future_carries_the_order_of_the_stream():
    work = dist.all_reduce(full(1), async_op=True)
    halved = work.get_future().then(lambda future: future.value()[0] / 2)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert halved.wait().tolist() == [1] * 4


@nccl
def test_a_result_may_grow_before_it_has_arrived(rank):
    dist.all_reduce(full(1))
    time.sleep(0.1 * rank)
    dist.all_reduce(tensor := full(1), async_op=True).block_current_stream()
    assert tensor.resize_(1000)[:4].tolist() == [2] * 4


@nccl
def test_a_message_may_be_freed_before_the_wait(rank):
    tensor = full(1 - rank)
    work = (dist.irecv if rank else dist.isend)(tensor, 1 - rank)
    if rank == 0:
        tensor.untyped_storage().resize_(0)
        full(2)
    work.wait()
    assert rank == 0 or tensor.tolist() == [1] * 4


@only_virtual  # real NCCL takes these, and gives wrong values or spoils memory
@nccl
@pytest.mark.filterwarnings("ignore:recv .* never waited for")  # that of the refused batch
def test_buffers_that_overlap_or_were_freed_are_refused(rank):
    whole, freed = full(rank), full(1)
    own, other = whole.chunk(2)[rank], whole.chunk(2)[1 - rank]
    dist.all_gather_into_tensor(whole, own)
    dist.reduce_scatter_tensor(own, whole)
    assert own.tolist() == [2 * rank] * 2
    for call in (
        lambda: dist.all_gather_into_tensor(whole, other),
        lambda: dist.reduce_scatter_tensor(other, whole),
        lambda: dist.all_to_all_single(whole, whole),
    ):
        with pytest.raises(ValueError, match=r"shares? memory"):
            call()
    freed.untyped_storage().resize_(4)
    with pytest.raises(torch.AcceleratorError, match="freed or shrunk"):
        dist.all_reduce(freed)
    with pytest.raises(ValueError, match="share memory"):
        batch((dist.isend, whole, 1 - rank), (dist.irecv, whole, 1 - rank))


@nccl
def test_only_members_make_a_group_with_local_synchronization(rank):
    if rank == 0:
        dist.all_reduce(full(1), group=dist.new_group([0], use_local_synchronization=True))


@pytest.mark.ranks(4, backend=NCCL, init=False, only=True)
def test_a_mesh_of_a_bound_group():
    rank = start(bound=True)
    mesh = init_device_mesh("cuda", (2, 2))
    dist.all_reduce(tensor := full(rank), group=mesh.get_group(0))
    assert tensor[0].item() == 2 + 2 * (rank % 2)
    dist.destroy_process_group()


@pytest.mark.ranks(2, backend=NCCL, init=False, only=True)
@pytest.mark.parametrize("selected", [False, True])
def test_a_mesh_selects_the_ranks_gpu_unless_the_program_has(rank, selected):
    if selected:
        torch.cuda.set_device(1 - rank)
    dist.init_process_group("nccl")
    init_device_mesh("cuda", (2,))
    assert torch.cuda.current_device() == (1 - rank if selected else rank)
    dist.destroy_process_group()
