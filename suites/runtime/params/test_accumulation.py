"""Gradients over several backward passes, and clipping them."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

import rankwise
import shardwise as sw
from suites.runtime.params.twins import STRATEGIES, Twins, mlp

pytestmark = pytest.mark.ranks(2, device="accelerator")


def build():
    model = mlp(4, 4, 4)
    model[1][0].bias = model[0][0].bias
    return model


@pytest.fixture
def every_twins(rank_device):
    places = [{}, {"device": rank_device, "cpu_offload": True}]
    return (
        Twins(build, ["0", "1"], strategy=strategy, **place)
        for strategy, place in itertools.product(STRATEGIES, places)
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
