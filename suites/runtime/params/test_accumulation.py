"""Gradients over several backward passes, and clipping them."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

import rankwise
import shardwise as sw
from suites.runtime.params.twins import STRATEGIES, Twins, forms, mlp

pytestmark = pytest.mark.ranks(2, device="accelerator")


def build():
    model = mlp(4, 4, 4)
    model[1][0].bias = model[0][0].bias
    return model


@pytest.fixture
def every_twins(rank_device):
    places = [{}, {"device": rank_device, "cpu_offload": True}]
    return (
        Twins(build, ["0", "1"], strategy=strategy, **place, **form)
        for strategy, place, form in itertools.product(STRATEGIES, places, forms())
    )


def test_gradients_add_up_with_and_without_no_sync(every_twins):
    for twins in every_twins:
        for deferred in (False, False, True, True, False):
            with sw.no_sync(twins.model) if deferred else contextlib.nullcontext():
                twins.backward()
            if not deferred:
                twins.check()


def test_no_sync_reduces_nothing(rank_device):
    for strategy in STRATEGIES:
        twins = Twins(build, ["0", "1"], strategy=strategy, device=rank_device)
        with sw.no_sync(twins.model), rankwise.calls() as calls:
            twins.backward()
        assert "reduce" not in str(calls)


def test_a_unit_used_only_under_no_sync_is_still_reduced(every_twins):
    for twins in every_twins:
        with sw.no_sync(twins.model):
            twins.backward()
        twins.loss = lambda model, x, rank: model[1](x).sum()
        twins.backward()
        twins.check()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_discards_what_no_sync_kept(set_to_none, every_twins):
    for twins in every_twins:
        with sw.no_sync(twins.model):
            twins.backward()
        for model in (twins.model, twins.plain):
            model.zero_grad(set_to_none)
        twins.backward()
        twins.check()


def test_clipping_uses_the_unsharded_norm(every_twins):
    for twins in every_twins:
        assert sw.clip_grad_norm_(twins.model, 1.0) == 0
        for max_norm, deferred in [(1e3, False), (0.01, False), (0.01, True)]:
            with sw.no_sync(twins.model) if deferred else contextlib.nullcontext():
                twins.backward()
            expected = nn.utils.clip_grad_norm_(twins.plain.parameters(), max_norm)
            torch.testing.assert_close(sw.clip_grad_norm_(twins.model, max_norm).cpu(), expected)
            twins.check()


@pytest.mark.parametrize("form", [0, 1], ids=["mesh", "plain"])
def test_a_penalty_on_the_shards_adds_to_what_no_sync_kept(form):
    def build_with_zeros():
        model = mlp(4, 4, 1)  # the last layer has one row, so some shards are empty
        nn.init.zeros_(model[0][0].bias)
        return model

    twins = Twins(build_with_zeros, ["0", "1"], **forms()[form])
    with sw.no_sync(twins.model):
        twins.backward()
    for model in (twins.model, twins.plain):
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
    twins.backward()
    twins.check()


@pytest.mark.parametrize("inside", [True, False])
def test_a_backward_for_chosen_parameters_leaves_what_no_sync_kept(inside):
    def for_one_weight(model):
        model(torch.ones(1, 4)).sum().backward(inputs=[model[1][0].weight])

    def as_a_result(model):
        torch.autograd.grad(model(torch.ones(1, 4)).sum(), list(model.parameters()))

    for backward in (for_one_weight, as_a_result):
        twins = Twins(build, ["0", "1"])
        with sw.no_sync(twins.model):
            twins.backward()
        with sw.no_sync(twins.model) if inside else contextlib.nullcontext():
            backward(twins.model)
        backward(twins.plain)
        twins.backward()
        twins.check()


def test_every_way_of_zeroing_discards_what_no_sync_kept():
    zeros = (
        lambda model: torch.optim.SGD(model.parameters(), foreach=True).zero_grad(False),
        lambda model: [parameter.grad.data.zero_() for parameter in model.parameters()],
        lambda model: [parameter.grad.detach().zero_() for parameter in model.parameters()],
    )
    for zero, form in itertools.product(zeros, forms()):
        twins = Twins(build, ["0", "1"], **form)
        with sw.no_sync(twins.model):
            twins.backward()
        zero(twins.model)
        zero(twins.plain)
        twins.backward()
        twins.check()


@pytest.mark.parametrize("form", [0, 1], ids=["mesh", "plain"])
def test_scaling_a_gradient_that_no_sync_kept_is_refused(form):
    twins = Twins(build, ["0", "1"], **forms()[form])
    with sw.no_sync(twins.model):
        twins.backward()
    weight = twins.model[0][0].weight
    for grad in (weight.grad, weight.grad.data):
        with pytest.raises(RuntimeError, match="no_sync has kept"):
            grad.div_(2)
    twins.backward()
    twins.check()
    assert type(weight.grad) is (sw.ShardedTensor, torch.Tensor)[form]
