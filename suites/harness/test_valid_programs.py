"""Programs that look odd and are right: none may raise a false alarm."""

import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from expecttest import assert_expected_inline
from torch.nn.parallel import DistributedDataParallel

import rankwise
from suites.harness.probes import A_WHILE, ENOUGH, Probes, Turns

BOTH = ["gloo", "threads"]

pytestmark = [pytest.mark.ranks(3, backend=BOTH, only=True), pytest.mark.filterwarnings("error")]


@pytest.fixture
def probes(rank, request, shared_tmp_path, monkeypatch):
    if "threads" in request.node.callspec.id:
        return Turns()
    return Probes(shared_tmp_path, rank, monkeypatch)


def test_a_slow_rank(rank, world_size, probes):
    if rank == 1:
        probes.keep_waiting(0, 2)
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == world_size


def test_uneven_all_to_all(rank, world_size):
    sends = [(rank + 2 * peer) % 3 for peer in range(world_size)]
    receives = [(peer + 2 * rank) % 3 for peer in range(world_size)]
    output = torch.empty(sum(receives), 2)
    dist.all_to_all_single(output, torch.full((sum(sends), 2), float(rank)), receives, sends)
    assert output[:, 0].tolist() == [p for p, count in enumerate(receives) for _ in range(count)]


def test_objects_of_different_sizes(rank, world_size):
    everyone, mine = [None] * world_size, [None]
    dist.all_gather_object(everyone, "x" * 1000 * rank)
    dist.scatter_object_list(mine, everyone if rank == 0 else None)
    assert mine == ["x" * 1000 * rank]


def test_a_rank_outside_a_subgroup_finishes_early(rank, probes):
    pair = dist.new_group([0, 2])
    if rank == 1:
        return
    if rank == 2:
        probes.keep_waiting(0)
    dist.all_reduce(total := torch.ones(1), group=pair)
    assert total.item() == 2


def test_tags_out_of_order(rank):
    if rank == 0:
        for work in [dist.isend(torch.full((tag,), 1.0 * tag), 1, tag=tag) for tag in (1, 2, 3)]:
            work.wait()
    if rank == 1:
        for tag in (3, 1, 2):
            dist.recv(message := torch.empty(tag), 0, tag=tag)
            assert message.tolist() == [tag] * tag


def test_receive_from_any_source_then_from_the_other(rank):
    if rank != 0:
        time.sleep(0.3 * (rank == 1))
        dist.send(torch.tensor([rank]), 0)
        return
    first = dist.recv(message := torch.tensor([0]))
    dist.recv(message, 3 - first)
    assert message.item() == 3 - first


def test_async_calls_in_different_orders_on_different_groups(rank, world_size):
    groups = [dist.new_group(), dist.new_group()]
    totals = [torch.ones(1), torch.ones(2)]
    order = (0, 1) if rank else (1, 0)
    for work in [dist.all_reduce(totals[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert torch.cat(totals).tolist() == [world_size] * 3


def test_ddp_join(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    with model.join():
        for _ in range(rank + 1):
            model(torch.ones(2)).sum().backward()
    assert model.module.bias.grad is not None


def test_a_message_sent_from_a_slow_backward(rank, probes):
    """DDP's first bucket is then under way, and rank 1 has not joined it yet."""
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model = DistributedDataParallel(layers, bucket_cap_mb=1e-6, find_unused_parameters=True)
    data = torch.ones(2, requires_grad=True)

    def tell_rank_1(_):
        probes.keep_waiting(1)
        dist.send(torch.ones(1), 1)

    loss = model(data).sum()
    if rank == 0:
        data.register_hook(tell_rank_1)
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    loss.backward()
    assert layers[1].bias.grad.tolist() == [1, 1]


def test_a_call_that_the_backend_refuses_on_one_rank(rank, world_size):
    if rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.empty(3)] * world_size, torch.ones(1))
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == world_size


def test_a_teardown_may_receive_what_a_test_sends(rank, request):
    if rank == 0:
        request.addfinalizer(lambda: dist.recv(torch.empty(1), 1))
    if rank == 1:
        with rankwise.calls() as calls:
            dist.send(torch.ones(1), 0)
        assert str(calls) == "send float32[1] to 0"


@pytest.mark.ranks(2, backend="gloo", only=True)
def test_a_background_thread_breaks_the_cycle(rank, probes):
    def send_once_both_are_seen_waiting():
        if probes.found_waiting(0, 1):
            dist.send(torch.ones(1), 1)
        else:
            threading.Timer(A_WHILE, send_once_both_are_seen_waiting).start()

    if rank == 0:
        send_once_both_are_seen_waiting()
    dist.recv(message := torch.empty(1), 1 - rank)
    if rank == 1:
        dist.send(message + 1, 0)
    assert message.item() == 2 - rank


@pytest.mark.ranks(2, backend="gloo", only=True)
def test_a_background_checkpoint(rank, shared_tmp_path):
    own_group = dist.new_group()
    time.sleep(0.3 * rank)
    saving = checkpoint.async_save(
        {"w": torch.ones(3)}, checkpoint_id=shared_tmp_path, process_group=own_group
    )
    for _ in range(5):
        dist.all_reduce(torch.ones(1))
    saving.result()
    checkpoint.load(state := {"w": torch.zeros(3)}, checkpoint_id=shared_tmp_path)
    assert state["w"].tolist() == [1, 1, 1]


@pytest.mark.ranks(2, backend="gloo", only=True)
def test_a_wait_with_a_timeout_is_no_deadlock(rank, probes):
    groups = [dist.new_group(), dist.new_group()]
    first = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)
    for _ in probes.until_probed():
        with pytest.raises(RuntimeError, match="timed out"):
            first.wait(timedelta(seconds=A_WHILE))
    dist.barrier()
    dist.all_reduce(torch.ones(1), group=groups[1 - rank])
    first.wait()


def test_calls_has_a_line_for_each_kind(rank, world_size):
    pair, one = dist.new_group([0, 2]), torch.ones(2)
    many = [torch.ones(2) for _ in range(world_size)]
    with rankwise.calls() as calls:
        dist.broadcast(torch.ones(8, 8), 0)
        dist.reduce(one, 1, dist.ReduceOp.MAX)
        dist.all_gather(many, one)
        dist.gather(one, many if rank == 2 else None, 2)
        dist.scatter(one, many if rank == 0 else None, 0)
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
        functional.all_reduce(one, "sum", dist.group.WORLD).sum()
        dist.monitored_barrier()
        if rank != 1:
            dist.all_reduce(one, group=pair)
    dist.barrier()
    if rank != 1:
        assert_expected_inline(
            str(calls),
            """\
broadcast float32[8,8] from 0
reduce MAX float32[2] to 1
all_gather float32[2]
gather float32[2] to 2
scatter float32[2] from 0
all_to_all_single float32[3]
all_reduce SUM float32[2]
monitored_barrier
all_reduce SUM float32[2] on ranks 0,2""",
        )


def test_compiled_code_is_observed(world_size):
    @torch.compile(backend="aot_eager")
    def step(x):
        y = functional.all_reduce(x + 1, "sum", dist.group.WORLD) * 2
        dist.all_reduce(y, async_op=True).wait()  # a graph break
        return y

    with rankwise.calls() as calls:
        assert step(torch.zeros(1)).item() == 2 * world_size**2
    assert str(calls).splitlines() == ["all_reduce SUM float32[1]"] * 2


@pytest.mark.ranks(2, backend="gloo", device="sim", only=True)
def test_a_probe_keeps_no_tensor_alive(rank, rank_device, monkeypatch, probes):
    send = socket.socket.sendall  # slow, as on a busy machine, so that the rank runs meanwhile
    monkeypatch.setattr(socket.socket, "sendall", lambda *args: time.sleep(0.01) or send(*args))

    def hold_a_tensor():
        tensor = torch.empty(4, device=rank_device)
        return sum(len(tensor) for _ in range(1000))

    if rank == 1:
        # While rank 0's call is unmatched, it is probed.
        while len(probes.answers(0)) < 3 * ENOUGH:
            time.sleep(0.02)
    work = dist.barrier(async_op=True)
    while not work.is_completed():
        hold_a_tensor()
        assert rankwise.device_memory().current == 0
