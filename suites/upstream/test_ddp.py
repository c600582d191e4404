"""torch's DistributedDataParallel."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from suites.upstream import training

pytestmark = pytest.mark.ranks(1, 3)


@pytest.mark.parametrize("gradient_as_bucket_view", [False, True])
def test_trains_like_the_unsharded_model(rank, world_size, rank_device, gradient_as_bucket_view):
    model = training.make_model(rank_device)
    with torch.no_grad():
        model[0].weight += rank  # DDP must start every rank from rank 0's weights.
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=gradient_as_bucket_view)

    training.train(ddp, rank_device, [rank])

    training.assert_same_weights(model, training.unsharded(world_size))


def test_no_sync_keeps_gradients_local_until_the_next_backward(rank, world_size, rank_device):
    ddp = DistributedDataParallel(training.make_model(rank_device))
    plain = training.make_model("cpu")

    def assert_gradients_are_those_of(loss):
        expected = torch.autograd.grad(loss, list(plain.parameters()))
        torch.testing.assert_close([p.grad.cpu() for p in ddp.parameters()], expected)

    with ddp.no_sync():
        training.loss(ddp, rank_device, 0, rank).backward()
    assert_gradients_are_those_of(training.loss(plain, "cpu", 0, rank))

    training.loss(ddp, rank_device, 1, rank).backward()
    losses = [training.loss(plain, "cpu", step, r) for step in (0, 1) for r in range(world_size)]
    assert_gradients_are_those_of(sum(losses) / world_size)


def test_join_lets_ranks_run_out_of_batches(rank, world_size, rank_device):
    def batches_of(r):
        return min(r + 1, training.STEPS)

    ddp = DistributedDataParallel(training.make_model(rank_device))
    with ddp.join():
        training.train(ddp, rank_device, [rank], range(batches_of(rank)))

    plain = training.make_model("cpu")
    optimizer = training.make_optimizer(plain)
    for step in range(batches_of(world_size - 1)):
        optimizer.zero_grad()
        active = [r for r in range(world_size) if step < batches_of(r)]
        (sum(training.loss(plain, "cpu", step, r) for r in active) / world_size).backward()
        optimizer.step()
    training.assert_same_weights(ddp.module, plain)


def test_a_communication_hook_replaces_the_reduction(rank, world_size, rank_device):
    reduced_on = []

    def average(future):
        total = future.value()[0]
        reduced_on.append(total.device)
        return total / world_size

    def hook(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(average)

    ddp = DistributedDataParallel(training.make_model(rank_device))
    ddp.register_comm_hook(None, hook)
    training.train(ddp, rank_device, [rank])

    assert reduced_on == [rank_device] * training.STEPS
    training.assert_same_weights(ddp.module, training.unsharded(world_size))
