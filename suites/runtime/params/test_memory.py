"""Device bytes, in units, for 8 equal units at 4 ranks and a batch of 1."""

import gc

import pytest
import torch
from torch import nn

import rankwise
import shardwise as sw
from suites.runtime.params.twins import line

# On `sim` bytes are exact, with no allocator's rounding and no library's workspace.
pytestmark = pytest.mark.ranks(4, only=True, device="sim")

WIDTH = 256
UNIT = (WIDTH + 1) * WIDTH * 4
ACTIVATIONS = 16 * WIDTH * 4 / UNIT  # each layer's output, and as many gradients


@pytest.fixture(autouse=True)
def empty_device():
    gc.collect()  # reused ranks may hold an earlier test's tensors in reference cycles


def build(device, **options):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    for layer in model:
        sw.shard_module(layer, device=device, **options)
    return sw.shard_module(model, device=device, **options)


def current():
    return rankwise.device_memory().current / UNIT


def peak():
    """Since the last call."""
    units = rankwise.device_memory().peak / UNIT
    rankwise.device_memory(reset_peak=True)
    return units


@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("offload", [False, True])
def test_full_shard_holds_a_few_units_at_a_time(offload, on_mesh, rank_device):
    model = build(rank_device, cpu_offload=offload, mesh=line() if on_mesh else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rest = 0 if offload else 2
    for _ in range(2):
        assert current() == rest
        peak()
        loss = model(torch.ones(1, WIDTH, device=rank_device)).sum()
        assert current() <= rest + ACTIVATIONS
        assert peak() <= rest + 3 + ACTIVATIONS
        loss.backward()
        assert current() <= 2 * rest + ACTIVATIONS
        optimizer.step()
        optimizer.zero_grad()
        assert peak() <= 7.5  # FSDP2's
        del loss


def test_shard_grad_op_keeps_units_only_until_backward(rank_device):
    model = build(rank_device, strategy="shard_grad_op")
    loss = model(torch.ones(1, WIDTH, device=rank_device)).sum()
    assert current() >= 2 + 8
    loss.backward()
    assert current() <= 2 + 2 + ACTIVATIONS


@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op", "no_shard"])
def test_nothing_stays_after_a_forward_with_no_backward(strategy, rank_device):
    model = build(rank_device, strategy=strategy, cpu_offload=True)
    model(torch.ones(1, WIDTH, device=rank_device))
    assert current() == 0
    peak()
    with torch.no_grad():
        model(torch.ones(1, WIDTH, device=rank_device))
    assert current() == 0
    assert peak() <= 3 + ACTIVATIONS


def test_frozen_units_are_freed_as_backward_passes_them(rank_device):
    model = build(rank_device)
    model[1:7].requires_grad_(False)
    loss = model(torch.ones(1, WIDTH, device=rank_device)).sum()
    peak()
    loss.backward()
    assert peak() <= 2 + 4 + ACTIVATIONS
    assert current() <= 2 + 0.5 + ACTIVATIONS


def test_a_gradient_of_the_input_alone_frees_every_unit(rank_device):
    model = build(rank_device)
    x = torch.ones(1, WIDTH, device=rank_device, requires_grad=True)
    loss = model(x).sum()
    torch.autograd.grad(loss, x)
    assert current() <= 2 + ACTIVATIONS


def test_a_model_built_on_meta_has_at_most_its_share_and_one_parameter(
    rank_device, shared_tmp_path
):
    peak()
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    for module in (*model, model):
        sw.shard_module(module, mesh=line(), device=rank_device)
    assert peak() == 0
    model.to_empty(device=rank_device)
    assert current() == 2
    for layer in model:
        layer.reset_parameters()
    sw.save(shared_tmp_path, model)
    sw.load(shared_tmp_path, model)
    assert peak() <= 2 + WIDTH * WIDTH * 4 / UNIT
