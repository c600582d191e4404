"""A table's `init` gives the values that it would give a plain weight, on the meta device too."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from suites.runtime.devices import gpu
from suites.runtime.embeddings.programs import SHARDINGS

ROWS, DIM = 1001, 48

INITS = {
    "uniform": partial(nn.init.uniform_, a=-0.1, b=0.3),
    "xavier": nn.init.xavier_uniform_,
    "fan_out": partial(nn.init.kaiming_normal_, mode="fan_out"),
    "truncated": partial(nn.init.trunc_normal_, a=-1, b=2),
    "truncated_narrowly": partial(nn.init.trunc_normal_, a=0, b=0.5),
    "by_hand": lambda weight: weight.data.copy_(torch.randn_like(weight) / len(weight) + 1),
    "own_generator": lambda weight: weight.normal_(generator=torch.Generator().manual_seed(0)),
}


def model(init, device):
    table = sw.Table("t", rows=ROWS, dim=DIM, features=["f"], init=init)
    return sw.EmbeddingBags([table], device=device)


def drawn_from_meta(init):
    served = sw.shard_for_serving(model(init, "meta"), world_size=1, devices=["cpu"])
    return served.state_dict()["ranks.0.tables.t.weight"]


def plain(init):
    weight = torch.empty(ROWS, DIM)
    init(weight)
    return weight


@pytest.mark.parametrize("init", [*INITS.values(), nn.init.orthogonal_], ids=[*INITS, "orthogonal"])
def test_a_real_table_gets_what_a_plain_weight_would(init):
    torch.manual_seed(0)
    weight = model(init, "cpu").tables["t"].weight
    torch.manual_seed(0)
    assert torch.equal(weight, plain(init))


@pytest.mark.parametrize("name", INITS)
def test_a_meta_table_gets_the_distribution_that_a_plain_weight_would(name):
    torch.manual_seed(0)
    weight, expected = drawn_from_meta(INITS[name]), plain(INITS[name])
    assert len(weight.unique(dim=0)) == ROWS
    # With 48,000 values each, these quantiles differ by about 0.01 standard deviations.
    levels = torch.linspace(0.1, 0.9, 9)
    margin = 0.05 * expected.std()
    assert_close(weight.quantile(levels), expected.quantile(levels), rtol=0, atol=margin)


@pytest.mark.ranks(3)
def test_values_do_not_depend_on_the_plan_or_the_rank_count():
    for init in (INITS["xavier"], INITS["truncated"], INITS["own_generator"]):
        torch.manual_seed(0)
        expected = drawn_from_meta(init)
        for sharding in SHARDINGS:
            torch.manual_seed(0)
            trained = sw.shard_embeddings(model(init, "meta"), {"t": sharding}, device=gpu())
            assert torch.equal(sw.full_state_dict(trained)["tables.t.weight"], expected)


@pytest.mark.parametrize(
    "init",
    [
        nn.init.orthogonal_,
        lambda weight: weight.normal_().div_(weight.norm()),
        lambda weight: weight.normal_()[0].zero_(),
        lambda weight: weight.copy_(torch.ones(ROWS, DIM)),
    ],
    ids=["orthogonal", "normalised", "padding_row", "pretrained"],
)
def test_an_init_that_needs_the_whole_table_is_refused_on_meta(init):
    with pytest.raises(ValueError, match=r"init of table 't' calls aten.*on the CPU"):
        drawn_from_meta(init)


@pytest.mark.parametrize("init", [torch.randn_like, lambda weight: weight.mul_(0.01)])
def test_an_init_that_does_not_fill_its_argument_is_refused(init):
    for build in (partial(model, device="cpu"), drawn_from_meta):
        with pytest.raises(ValueError, match="init of table 't' left elements unset"):
            build(init)


@pytest.mark.ranks(2)
def test_ranks_that_hold_none_of_the_table_raise_too():
    with pytest.raises(ValueError, match="init of table 't'"):
        sw.shard_embeddings(model(nn.init.orthogonal_, "meta"), {"t": "table_wise"}, device=gpu())
