"""Random programs give the outputs and gradients of `torch.nn.functional.embedding_bag`."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import rankwise
import shardwise as sw
from shardwise.state import Box, layout_of
from suites.runtime.embeddings.programs import oracle, programs, seeded


def check_step(module, model, all_inputs, rank):
    """Run rank `rank`'s batch through `module`, and all the batches through the oracle."""
    values = model.values()
    batches = [inputs.batch() for inputs in all_inputs]
    expected = [oracle(model, values, *pair) for pair in zip(all_inputs, batches, strict=True)]
    losses = [inputs.loss(pooled) for inputs, pooled in zip(all_inputs, expected, strict=True)]

    batch = all_inputs[rank].batch()
    pooled = module(batch)
    assert_close(pooled, expected[rank])
    loss = all_inputs[rank].loss(pooled)
    for root in (loss, sum(losses)):
        if root.requires_grad:
            root.backward()

    if batch.weights is not None:
        assert_close(batch.weights.grad, batches[rank].weights.grad)
    assert dict(module.named_parameters()).keys() == values.keys()
    for key, parameter in module.named_parameters():
        check_gradient(parameter, values[key].grad, len(all_inputs))


def check_gradient(parameter, total, ranks):
    if total is None:
        assert parameter.grad is None
        return
    assert parameter.grad.layout == total.layout
    layout = layout_of(parameter)
    box = layout.box if layout else Box((0,) * total.dim(), total.shape)
    if box is None:
        assert parameter.grad.numel() == 0
        return
    assert_close(parameter.grad.to_dense(), box.of(total.to_dense()) / ranks)
    if total.is_sparse:  # a row of zeros still moves SparseAdam
        rows = total.coalesce().indices()[0] - box.offsets[0]
        held = rows[(rows >= 0) & (rows < box.sizes[0])]
        assert_close(parameter.grad.coalesce().indices()[0], held)


def train_each(drawn):
    for model, all_inputs in drawn:
        trained = sw.shard_embeddings(model.build(), model.plan)
        check_step(trained, model, all_inputs, dist.get_rank())
    return len(drawn)


@settings(seeded, max_examples=100)
@given(programs(batches=1))
def test_the_unsharded_model(program):
    model, all_inputs = program
    check_step(model.build(), model, all_inputs, rank=0)


@pytest.mark.parametrize("backend", ["gloo", "threads"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@settings(seeded, max_examples=3)
@given(data=st.data())
def test_training(size, backend, data):
    # Many programs a launch, which costs more than any of them.
    drawn = [data.draw(programs(batches=size)) for _ in range(10)]
    assert rankwise.run(train_each, drawn, ranks=size, backend=backend) == [10] * size


@settings(seeded, max_examples=60)
@given(programs(batches=2), st.integers(1, 6), st.sampled_from(["cpu", "meta"]))
def test_serving(program, world_size, device):
    model, all_inputs = program
    served = sw.shard_for_serving(model.build(), model.plan, world_size=world_size)
    graph = sw.trace(sw.shard_for_serving(model.build(device), model.plan, world_size=world_size))
    assert list(graph.state_dict()) == list(served.state_dict())
    if device == "meta":
        graph.load_state_dict(served.state_dict(), assign=True)
    with torch.no_grad():
        for inputs in all_inputs:
            expected = oracle(model, model.values(), inputs, inputs.batch())
            assert_close(served(inputs.batch()), expected)
            assert_close(graph(inputs.batch()), expected)
