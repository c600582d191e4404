"""Bad input raises a clear error on every rank, hangs none, and changes nothing."""

import copy

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import shardwise as sw
from suites.runtime.devices import gpu
from suites.runtime.params.twins import Twins, mlp

pytestmark = pytest.mark.ranks(2)


def build():
    return mlp(4, 4, 2)


def test_bad_options_on_one_rank(rank, world_size):
    model = build().to(gpu())
    before = copy.deepcopy(model.state_dict())
    messages = []
    for options in (
        {"strategy": "zero3"},
        {"param_dtype": "bf16"},
        {"reduce_dtype": torch.int32},
        {"cpu_offload": "no"},
        {"device": "meta"},
    ):
        with pytest.raises((ValueError, TypeError)) as error:
            sw.shard_module(model, **(options if rank == world_size - 1 else {}))
        messages.append(str(error.value).removeprefix(f"On rank {world_size - 1}: "))
    assert_expected_inline(
        "\n".join(messages),
        """\
strategy='zero3' is unknown. Pass one of 'full_shard', 'shard_grad_op', 'no_shard'.
param_dtype='bf16' is not a floating-point dtype. Pass one such as torch.bfloat16, or None.
reduce_dtype=torch.int32 is not a floating-point dtype. Pass one such as torch.bfloat16, or None.
cpu_offload='no' is not a bool. Pass True or False.
Nothing can be computed on 'meta'. Pass a real device.""",
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    sw.shard_module(model)


@pytest.mark.ranks(2, 3, only=True)
def test_ranks_that_pass_different_things(rank):
    with pytest.raises(ValueError, match=r"rank 0 has weight as torch.float32\[1, 4\]"):
        sw.shard_module(nn.Linear(4, 1 + rank), device=gpu())
    with pytest.raises(ValueError, match="rank 0 has strategy='no_shard'"):
        sw.shard_module(build(), strategy="full_shard" if rank else "no_shard", device=gpu())


def test_modules_that_cannot_be_sharded():
    twins = Twins(build, ["0"])
    tied = nn.Linear(4, 4)
    tied.weight = twins.model[0][0].weight
    messages = []
    for module in (
        twins.model,
        twins.model[1],
        nn.ModuleList([build()]),
        nn.Linear(2, 2, device="meta"),
        nn.LazyLinear(2),
        tied,
        "model",
    ):
        with pytest.raises((ValueError, TypeError)) as error:
            sw.shard_module(module, strategy="no_shard", device=gpu())
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
This Sequential is sharded already. Call shard_module once on each module.
This Sequential is sharded already, as part of a module around it. Shard inner modules first.
A ModuleList has no forward, so nothing would gather its parameters. Shard the modules in it, or the one that calls them.
weight has no values yet, as it is lazy or on 'meta'. Initialise it before sharding. With mesh=, it may stay on 'meta'.
weight has no values yet, as it is lazy or on 'meta'. Initialise it before sharding.
weight is tied to a parameter that was sharded in another way. Give both modules the same group, device and cpu_offload, and use 'no_shard' for both or neither.
shard_module got a str. Pass a torch.nn.Module.""",
    )
    twins.train()


def test_summoning_during_a_pass():
    twins = Twins(build, ["0", "1"])

    def summon(module):
        with (
            pytest.raises(RuntimeError, match="during a forward or backward"),
            sw.summon_full_params(module),
        ):
            pass
        refused.append(module)

    def hook(module, args, output):
        for target in (twins.model, *twins.model, module):
            summon(target)
        output.register_hook(lambda _: summon(twins.model))

    refused = []
    twins.model[0][0].register_forward_hook(hook)
    twins.train(1)
    assert len(refused) == 5


def test_what_is_refused_inside_summon():
    twins = Twins(build, ["0"])
    with sw.summon_full_params(twins.model):
        with pytest.raises(RuntimeError, match="already"), sw.summon_full_params(twins.model[0]):
            pass
        for function in (sw.full_state_dict, sw.sharded_state_dict):
            with pytest.raises(RuntimeError, match="Call it after the block"):
                function(twins.model)
    with pytest.raises(ValueError, match="keeps its old"), sw.summon_full_params(twins.model):
        twins.model[1][0].bias.data = torch.zeros(9)
    twins.train()


def test_misuse_that_would_give_wrong_numbers():
    twins = Twins(build, ["0"])
    model, x = twins.model, twins.batch(0)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(ValueError, match="is not a norm"):
        sw.clip_grad_norm_(model, -1)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        torch.autograd.grad(model(x).sum(), list(model.parameters()), create_graph=True)

    loss = model(x).sum()
    with torch.no_grad():
        model[1][0].weight.mul_(1)
    with pytest.raises(RuntimeError, match="between a forward and its backward"):
        loss.backward()

    weight, model[0][0].weight = model[0][0].weight, nn.Parameter(torch.ones(4, 4))
    with pytest.raises(RuntimeError, match="'weight' was replaced"):
        model(x)
    model[0][0].weight = weight
    twins.train()


def test_parameters_added_after_sharding_are_refused_as_ranks_would_drift_apart():
    twins = Twins(build, ["0"])
    model, x = twins.model, twins.batch(0)
    model[0].scale = nn.Parameter(torch.ones(1))
    with pytest.raises(RuntimeError, match="scale was added after shard_module"):
        model(x)
    del model[0].scale

    for net in (model, twins.plain):
        torch.manual_seed(1)
        net[1][0] = nn.Linear(4, 3)
    with pytest.raises(RuntimeError, match=r"1\.0\.weight was added after shard_module"):
        model(x)
    sw.shard_module(model[1][0], device=gpu())
    twins.train()


@pytest.mark.ranks(1, 2)
def test_a_layer_called_outside_its_unit_does_not_compute_with_shards():
    for strategy in ("full_shard", "no_shard"):
        twins = Twins(build, ["0"], strategy=strategy)
        model, x = twins.model, twins.batch(0).to(twins.device)
        for call in (model.forward, model[1], model[0][0]):
            with pytest.raises(RuntimeError, match="Linear was called outside"):
                call(x)
        with sw.summon_full_params(model):
            torch.testing.assert_close(model[1](x).cpu(), twins.plain[1](x.cpu()))
        twins.train()
    with torch.no_grad():  # they are whole, and there is no gradient to average
        torch.testing.assert_close(model[1](x).cpu(), twins.plain[1](x.cpu()))


def test_a_backward_that_bypasses_the_outputs_raises_and_does_not_read_freed_memory():
    model, hidden = sw.shard_module(build(), device=gpu()), []
    model[1].register_forward_hook(lambda module, args, output: hidden.append(output))
    model(torch.ones(1, 4, device=gpu()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hidden[0].sum().backward()


def test_a_write_to_a_parameter_in_forward_is_reported():
    model = sw.shard_module(nn.Embedding(4, 4, max_norm=0.1), device=gpu())
    with pytest.warns(UserWarning, match="is lost"):
        model(torch.tensor([1], device=gpu()))


def test_a_state_that_does_not_fit_on_one_rank(rank, world_size):
    twins = Twins(build, ["0"])
    good = {key: value + 1 for key, value in twins.plain.state_dict().items()}
    messages = []
    for bad in (
        {key: value for key, value in good.items() if key != "1.0.bias"},
        good | {"1.0.bias": torch.zeros(3)},
        good | {"1.0.bias": None, "extra": torch.zeros(3)},
        "model.pt",
    ):
        with pytest.raises((ValueError, TypeError)) as error:
            sw.load_full_state_dict(twins.model, bad if rank == world_size - 1 else good)
        messages.append(str(error.value).removeprefix(f"On rank {world_size - 1}: "))
        twins.check()
    assert_expected_inline(
        "\n".join(messages),
        """\
The state does not fit the module: 1.0.bias is missing. Nothing was loaded. Pass the state of a model with the same structure.
The state does not fit the module: 1.0.bias has shape [3], not [2]. Nothing was loaded. Pass the state of a model with the same structure.
The state does not fit the module: extra is not in the module; 1.0.bias is a NoneType, not a tensor. Nothing was loaded. Pass the state of a model with the same structure.
The state is a str. Pass a state dict.""",
    )


def test_a_sharded_state_that_does_not_fit(rank):
    twins, other = Twins(build, ["0"]), Twins(lambda: mlp(4, 4, 3))
    optimizer = torch.optim.Adam(twins.model.parameters())
    with sw.summon_full_params(twins.model), torch.no_grad():
        twins.model[0][0].bias.neg_()
    good = sw.sharded_state_dict(twins.model, optimizer)
    sw.load_full_state_dict(twins.model, twins.plain.state_dict())
    fewer = torch.optim.Adam(twins.model[0].parameters())
    for bad, message in [
        (good | {"version": 2}, "format version 2"),
        (good | {"model": {}}, "0.0.weight is missing"),
        (twins.plain.state_dict(), "use load_full_state_dict"),
        (sw.sharded_state_dict(other.model), r"1.0.weight has shape \[3, 4\], not \[2, 4\]"),
        (sw.sharded_state_dict(twins.model), "holds no optimiser"),
        (sw.sharded_state_dict(twins.model, fewer), "parameter groups differ"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.load_sharded_state_dict(twins.model, good if rank else bad, optimizer)
        twins.check()
    with pytest.raises(ValueError, match="a parameter that the module does not"):
        sw.sharded_state_dict(other.model, optimizer)
    with pytest.raises(RuntimeError, match="Use full_state_dict"):
        good["model"]["0.0.bias"] + 1
