"""CPU offload, and no_shard at world size 1.

The test that this comes from took an offload option and never passed it on. Real offload then
exposed a bug in the path that one rank took. These run on an accelerator, because on a plain CPU
offload moves nothing and the test would be empty again.
"""

import copy
import gc
import itertools

import pytest
import torch
from torch import nn

import rankwise
import shardwise as sw
from suites.regressions.forms import in_both_forms, mesh_for

pytestmark = [pytest.mark.ranks(1, 2, 3, 4, device="accelerator"), in_both_forms]

CPU = torch.device("cpu")


def build(start, **options):
    """The sharded model and its unsharded twin."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3))
    model = copy.deepcopy(plain).to(start)
    sw.shard_module(model[0], **options)
    return sw.shard_module(model, **options), plain


def assert_at_rest(model, device, offload, bytes_before):
    resting = {parameter.device for parameter in model.parameters()}
    if offload:
        assert resting == {CPU}, "offloaded shards must rest on the CPU"
        assert rankwise.device_memory().current == bytes_before, "the device must hold no shard"
    else:
        assert resting == {device}, "shards must rest on the device"


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offload"])
@pytest.mark.parametrize("strategy", ["full_shard", "shard_grad_op", "no_shard"])
def test_a_write_persists_only_with_writeback(strategy, offload, form, rank_device):
    mesh = mesh_for(form)
    gc.collect()  # reused ranks may hold an earlier test's tensors in reference cycles
    for writeback, layer, start in itertools.product([True, False], [0, 1], [CPU, rank_device]):
        print(f"{writeback=} {layer=} {start=}")
        check_write(mesh, strategy, offload, writeback, layer, start, rank_device)


def check_write(mesh, strategy, offload, writeback, layer, start, device):
    before = rankwise.device_memory().current
    model, plain = build(start, mesh=mesh, strategy=strategy, device=device, cpu_offload=offload)
    assert_at_rest(model, device, offload, before)

    written = torch.arange(plain[layer].weight.numel()).view_as(plain[layer].weight).float()
    with sw.summon_full_params(model, writeback=writeback), torch.no_grad():
        for whole, expected in zip(model.parameters(), plain.parameters(), strict=True):
            assert whole.device == device, "summoned parameters must be on the device"
            assert torch.equal(whole.cpu(), expected), "summoned parameters must be whole"
        model[layer].weight.copy_(written)
    assert_at_rest(model, device, offload, before)

    if writeback:
        plain[layer].weight.data = written
    state = sw.full_state_dict(model)
    for key, expected in plain.state_dict().items():
        assert torch.equal(state[key], expected), "a write must persist if and only if written back"

    inputs = torch.ones(2, 5)
    model(inputs.to(device)).sum().backward()
    assert_at_rest(model, device, offload, before)
    assert all(p.grad.device == p.device for p in model.parameters())
    torch.testing.assert_close(model(inputs.to(device)).cpu(), plain(inputs))
