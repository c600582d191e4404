"""`summon_full_params(rank0_only=True)`, and its refusal of writeback."""

import copy
import itertools

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import rankwise
import shardwise as sw
from suites.regressions.forms import in_both_forms, mesh_for
from suites.runtime.params.twins import local

pytestmark = [
    pytest.mark.ranks(1, 2, 3, 4, device="accelerator"),
    pytest.mark.parametrize("param_dtype", [None, torch.bfloat16], ids=["float32", "mixed"]),
    in_both_forms,
]

RECURSE_AND_OFFLOAD = list(itertools.product([True, False], repeat=2))


def build(form, device, param_dtype):
    """The sharded model and its unsharded twin."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 3))
    model = copy.deepcopy(plain)
    options = {"mesh": mesh_for(form), "device": device, "param_dtype": param_dtype}
    sw.shard_module(model[0], **options)
    return sw.shard_module(model, **options), plain


def values(model):
    return {name: local(parameter).cpu().clone() for name, parameter in model.named_parameters()}


def assert_trains(model, plain, device, param_dtype):
    """Every rank has the same batch, so the mean gradient is that of the twin."""
    twin = copy.deepcopy(plain).to(device, param_dtype)
    inputs = torch.ones(2, 5, device=device)
    expected = twin(inputs.to(param_dtype)).sum()
    loss = model(inputs).sum()
    torch.testing.assert_close(loss, expected)
    loss.backward()
    expected.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    stepped = sw.full_state_dict(model)
    for name, parameter in plain.named_parameters():
        step = (parameter - stepped[name]).detach().to(param_dtype)
        torch.testing.assert_close(step, twin.get_parameter(name).grad.cpu())


def test_only_rank_0_sees_whole_parameters(form, param_dtype, rank, rank_device):
    model, plain = build(form, rank_device, param_dtype)
    shards = values(model)
    for recurse, offload_to_cpu in RECURSE_AND_OFFLOAD:
        print(f"{recurse=} {offload_to_cpu=}")
        with sw.summon_full_params(
            model, rank0_only=True, writeback=False, recurse=recurse, offload_to_cpu=offload_to_cpu
        ):
            for name, parameter in model.named_parameters():
                assert parameter.dtype == torch.float32
                if rank == 0 and (recurse or name.startswith("1.")):
                    whole = plain.get_parameter(name)
                    assert torch.equal(parameter.cpu(), whole), "rank 0 must see it whole"
                    assert parameter.device.type == ("cpu" if offload_to_cpu else rank_device.type)
                else:
                    mine = local(parameter).cpu()
                    assert torch.equal(mine, shards[name]), "this must stay a shard"
                    assert parameter.device == rank_device
        torch.testing.assert_close(values(model), shards, rtol=0, atol=0)
    assert_trains(model, plain, rank_device, param_dtype)


def test_writeback_is_refused_before_any_collective(form, param_dtype, rank_device):
    model, plain = build(form, rank_device, param_dtype)
    for (recurse, offload_to_cpu), writeback in itertools.product(
        RECURSE_AND_OFFLOAD, [{}, {"writeback": True}]
    ):
        options = {"recurse": recurse, "offload_to_cpu": offload_to_cpu, **writeback}
        with (
            rankwise.calls() as calls,
            pytest.raises(ValueError) as refusal,
            sw.summon_full_params(model, rank0_only=True, **options),
        ):
            pass
        assert str(calls) == ""
        assert_expected_inline(
            str(refusal.value),
            """writeback=True needs full parameters on every rank, but rank0_only=True gathers them on rank 0 alone. Pass writeback=False.""",
        )
    assert_trains(model, plain, rank_device, param_dtype)
