"""Every option of `summon_full_params` with every other."""

import itertools

import pytest
import torch

import shardwise as sw
from suites.runtime.params.twins import STRATEGIES, Twins, forms, local, mlp, my_rows

pytestmark = pytest.mark.ranks(2, device="accelerator")

NAMES = ("recurse", "writeback", "rank0_only", "offload_to_cpu", "with_grads")
EVERY = [
    dict(zip(NAMES, flags, strict=True)) for flags in itertools.product([True, False], repeat=5)
]
VALID = [options for options in EVERY if not (options["writeback"] and options["rank0_only"])]


@pytest.fixture(params=[0, 1], ids=["mesh", "plain"])
def form(request):
    return forms()[request.param]


def build():
    model = mlp(4, 5, 2)
    model[1][0].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_combination(strategy, offload, rank, rank_device):
    for form in forms():
        options = {"strategy": strategy, "cpu_offload": offload, "device": rank_device, **form}
        check_every_combination(Twins(build, ["0"], **options), rank, rank_device)


def check_every_combination(twins, rank, rank_device):
    twins.backward()
    resting = next(twins.model.parameters()).device
    for options in VALID:
        print(options)
        with sw.summon_full_params(twins.model, **options), torch.no_grad():
            for name, ours, theirs in twins.pairs():
                covered = options["recurse"] or name.startswith("1.")
                if covered and (rank == 0 or not options["rank0_only"]):
                    check_and_negate(ours, theirs, options, rank_device)
                else:
                    torch.testing.assert_close(local(ours).cpu(), my_rows(theirs, twins.strategy))
        assert {parameter.device for parameter in twins.model.parameters()} == {resting}
        twins.check()
    twins.train(1)


def check_and_negate(ours, theirs, options, device):
    assert ours.device.type == ("cpu" if options["offload_to_cpu"] else device.type)
    tensors = [(ours, theirs)]
    if options["with_grads"] and theirs.grad is not None:
        tensors.append((ours.grad, theirs.grad))
    else:
        assert ours.grad is None
    for whole, expected in tensors:
        torch.testing.assert_close(whole.cpu(), expected)
        whole.neg_()
        if options["writeback"]:
            expected.neg_()


def test_the_module_is_usable_after_an_exception(rank_device):
    twins = Twins(build, ["0"], cpu_offload=True, device=rank_device)
    twins.backward()
    for options in VALID:
        with pytest.raises(KeyError), sw.summon_full_params(twins.model, **options):
            raise KeyError
        twins.check()
    twins.train(1)


def test_a_layer_within_a_unit_can_be_summoned(form):
    twins = Twins(build, **form)
    with sw.summon_full_params(twins.model[0]):
        torch.testing.assert_close(
            twins.model[0].state_dict(), twins.plain[0].state_dict(), check_device=False
        )
        with pytest.raises(RuntimeError, match="only some of its parameters are whole"):
            twins.model(twins.batch(0))
    twins.train()


def test_forward_works_inside_and_backward_is_refused(form, rank, rank_device):
    twins = Twins(build, ["0"], device=rank_device, **form)
    x = twins.batch(rank)
    for options in VALID:
        with sw.summon_full_params(twins.model, **options):
            if not options["rank0_only"] or (rank == 0 and options["recurse"]):
                output = twins.model(x.to(rank_device))
                torch.testing.assert_close(output.cpu(), twins.plain(x))
    with sw.summon_full_params(twins.model), pytest.raises(RuntimeError, match="Train outside"):
        twins.model(x.to(rank_device)).sum().backward()
    twins.train()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_summoning_with_autograd_off(form, mode, rank):
    twins = Twins(build, ["0"], **form)
    twins.backward()
    with mode(), sw.summon_full_params(twins.model, with_grads=True):
        torch.testing.assert_close(
            twins.model(twins.batch(rank)).cpu(), twins.plain(twins.batch(rank))
        )
    twins.train()


def test_summoning_between_forward_and_backward(form):
    def loss(model, x, rank):
        output = model(x)
        with sw.summon_full_params(model):
            assert model[0][0].weight.shape == (5, 4)
        return output.sum()

    for strategy in STRATEGIES:
        Twins(build, ["0"], loss=loss, strategy=strategy, **form).train()
