"""Bad input is refused by name, on every rank, and changes nothing."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn, tensor
from torch.testing import assert_close

import shardwise as sw
from suites.runtime.devices import gpu

GOOD = sw.JaggedBatch(["clicks", "views"], tensor([0, 6, 1, 2]), tensor([2, 0, 1, 1]))
PLAN = {"items": "row_wise", "pages": "table_wise"}

BAD_BATCHES = [
    ({"values": tensor([0, 7, 1, 2])}, ValueError, "'clicks' got id 7, but the table has 7 rows"),
    ({"values": tensor([0, 6, 3, 2])}, ValueError, "'views' got id 3, but the table has 3 rows"),
    ({"values": tensor([0, 6, 1, -1])}, ValueError, "'views' got id -1"),
    ({"values": tensor([0.0, 6, 1, 2])}, TypeError, "values has dtype torch.float32"),
    ({"values": tensor([[0, 6, 1, 2]])}, ValueError, r"values has shape \[1, 4\]"),
    ({"values": None}, TypeError, "values is a NoneType"),
    ({"values": GOOD.values.to("meta")}, ValueError, "values is on the meta device"),
    ({"lengths": tensor([2, 0, 1, 2])}, ValueError, "add up to 5.* 4 ids.* run out in 'views'"),
    ({"lengths": tensor([2, 0, 1, 0])}, ValueError, "add up to 3.* 4 ids.* after feature 'views'"),
    ({"lengths": tensor([2, 1, 2, -1])}, ValueError, "'views' has length -1 for sample 1"),
    ({"lengths": tensor([2**63 - 1] * 2 + [3, 3])}, ValueError, "'clicks' has length 92233"),
    ({"lengths": tensor([2, 1, 1])}, ValueError, r"3 entries.* 2 keys \['clicks', 'views'\]"),
    ({"keys": ["clicks"]}, ValueError, r"lacks the keys \['views'\]"),
    ({"keys": []}, ValueError, r"lacks the keys \['clicks', 'views'\]"),
    ({"keys": ["clicks", "likes"]}, ValueError, "key 'likes', which no table lists"),
    ({"keys": ["clicks", "clicks"]}, ValueError, "key 'clicks' 2 times"),
    ({"keys": "clicks"}, TypeError, "keys is the string 'clicks'"),
    ({"keys": {"clicks", "views"}}, TypeError, "keys is a set.* in the order of lengths"),
    ({"keys": None}, TypeError, "keys is a NoneType"),
    ({"weights": torch.ones(3)}, ValueError, "weights has 3 entries, but values holds 4"),
    ({"weights": torch.ones(4) * 1j}, TypeError, "weights has dtype torch.complex64"),
]


def table(name="items", **changes):
    return sw.Table(name, **{"rows": 7, "dim": 2, "features": ["clicks"], **changes})


def model(processor=None):
    tables = [table(), table("pages", rows=3, features=["views"])]
    return sw.EmbeddingBags(tables, processors={"clicks": processor or sw.PositionWeights(2)})


def too_wide():
    bags = model()
    bags.tables["items"].weight = nn.Parameter(torch.ones(7, 3))
    return bags


def serve(plan=None, **options):
    return sw.shard_for_serving(model(), plan, **{"world_size": 2, **options})


@pytest.mark.parametrize(("changes", "kind", "message"), BAD_BATCHES)
def test_a_bad_batch_in_one_process(changes, kind, message):
    for module in (model(), serve(PLAN), sw.trace(serve(PLAN))):
        with pytest.raises(kind, match=message):
            module(replace(GOOD, **changes))


@pytest.mark.ranks(1, 3)
def test_one_ranks_bad_batch_raises_on_all_and_changes_nothing(rank, world_size):
    trained = sw.shard_embeddings(model(), PLAN, device=gpu())
    before = trained(GOOD)
    cases = [(replace(GOOD, **changes), *rest) for changes, *rest in BAD_BATCHES]
    cases.append(({"clicks": [0]}, TypeError, "The batch is a dict"))
    for index, (batch, kind, message) in enumerate(cases):
        culprit = index % world_size
        with pytest.raises(kind, match=message) as caught:
            trained(batch if rank == culprit else GOOD)
        assert (f"rank {culprit}" in str(caught.value)) == (rank != culprit)
    assert all(parameter.grad is None for parameter in trained.parameters())
    assert_close(trained(GOOD), before, rtol=0, atol=0)


class WrongOnLastRank(nn.Module):
    def forward(self, ids, positions):
        last = dist.get_rank() == dist.get_world_size() - 1
        return torch.ones((len(ids), 1) if last else len(ids), device=ids.device)


@pytest.mark.ranks(3)
def test_a_processor_that_fails_on_one_rank_raises_on_all():
    trained = sw.shard_embeddings(model(WrongOnLastRank()), PLAN, device=gpu())
    with pytest.raises(ValueError, match=r"feature 'clicks' returned shape \[2, 1\] for 2 ids"):
        trained(GOOD)


@pytest.mark.ranks(3)
def test_one_ranks_bad_arguments_raise_on_all(rank, world_size):
    tied = sw.EmbeddingBags([table(), table("pages", features=["views"])])
    tied.tables["pages"].weight = tied.tables["items"].weight
    shared = model()
    shared.processors["clicks"].table = shared.tables["pages"]
    cases = [
        ({"bags": shared}, ValueError, "'pages' shares its weight with .* feature 'clicks'"),
        ({"bags": too_wide()}, ValueError, r"'items' has a weight of shape \[7, 3\]"),
        ({"device": "xla"}, RuntimeError, "(?i)xla"),
        ({"plan": {"itmes": "row_wise"}}, ValueError, "'itmes': 'row_wise', but no table"),
        ({"device": "meta"}, ValueError, "device='meta' cannot hold shards"),
        ({"bags": nn.Linear(1, 1)}, TypeError, "not a Linear"),
        ({"bags": tied}, ValueError, "'items' and 'pages' share one weight"),
    ]
    if world_size > 1:
        cases += [
            ({"plan": {**PLAN, "items": "column_wise"}}, ValueError, "disagree.*column_wise"),
            ({"bags": model(sw.PositionWeights(3))}, ValueError, r"disagree.*float32\[3\]"),
        ]
    for changes, kind, message in cases:
        arguments = {"bags": model(), "plan": PLAN, "device": gpu()}
        arguments.update(changes if rank == world_size - 1 else {})
        with pytest.raises(kind, match=message):
            sw.shard_embeddings(**arguments)


@pytest.mark.ranks(2, only=True)
def test_ranks_must_agree_on_processors_that_have_no_state(rank):
    bags = sw.EmbeddingBags([table()], {"clicks": WrongOnLastRank()} if rank else None)
    with pytest.raises(ValueError, match=r"disagree.*WrongOnLastRank"):
        sw.shard_embeddings(bags, device=gpu())


@pytest.mark.ranks(2, only=True)
def test_a_rank_outside_the_group_is_refused(rank):
    group = dist.new_group([0])
    if rank == 1:
        with pytest.raises(ValueError, match="not in `group`"):
            sw.shard_embeddings(model(), group=group)


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda: table("a.b"), ValueError, "'a.b' cannot name a table"),
        (lambda: table(""), ValueError, "'' cannot name a table"),
        (lambda: table(3), TypeError, "must be a string, not 3"),
        (lambda: table(features=["a.b"]), ValueError, "'a.b' cannot name a feature"),
        (lambda: table(features="clicks"), TypeError, "features='clicks', which is not a list"),
        (lambda: table(features=[]), ValueError, "'items' has no features"),
        (lambda: table(rows=0), ValueError, "rows of table 'items' must be at least 1, not 0"),
        (lambda: table(dim=2.0), TypeError, "dim of table 'items' must be an int, not 2.0"),
        (lambda: table(pooling="max"), ValueError, "pooling='max'"),
        (lambda: table(init="uniform"), TypeError, "init='uniform'. Pass a function"),
        (lambda: sw.JaggedBatch([], [], []).to(torch.half), TypeError, "Pass a device"),
        (lambda: sw.PositionWeights(0), ValueError, "max_length must be at least 1, not 0"),
        (lambda: sw.EmbeddingBags([]), ValueError, "tables is empty"),
        (lambda: sw.EmbeddingBags(table()), TypeError, "must be a list of Table"),
        (lambda: sw.EmbeddingBags(["items"]), TypeError, "only Table objects, not 'items'"),
        (lambda: sw.EmbeddingBags([table(), table()]), ValueError, "2 tables are named 'items'"),
        (lambda: sw.EmbeddingBags([table(), table("b")]), ValueError, "'clicks' is listed 2 times"),
        (lambda: sw.EmbeddingBags([table()], {"x": nn.ReLU()}), ValueError, "the feature 'x'"),
        (lambda: sw.EmbeddingBags([table()], {"clicks": abs}), TypeError, "Pass an nn.Module"),
        (lambda: sw.EmbeddingBags([table()], [nn.ReLU()]), TypeError, "must map features"),
        (lambda: serve({"clicks": "row_wise"}), ValueError, "'clicks': 'row_wise', but no table"),
        (lambda: serve({}), ValueError, "names no table"),
        (lambda: serve({"items": "rows"}), ValueError, "'items': 'rows', which is no way"),
        (lambda: serve("row_wise"), TypeError, "plan is 'row_wise'"),
        (lambda: serve(world_size=0), ValueError, "world_size must be at least 1, not 0"),
        (lambda: serve(devices=["cpu"]), ValueError, "1 entries, but world_size is 2"),
        (lambda: serve(devices="cpu"), TypeError, r"\['cpu'\] \* 2"),
        (lambda: sw.shard_for_serving(serve(), world_size=2), TypeError, "Only an EmbeddingBags"),
        (lambda: sw.shard_for_serving(too_wide(), world_size=2), ValueError, r"shape \[7, 3\]"),
        (lambda: sw.trace(model()), TypeError, "Pass what shard_for_serving returned"),
    ],
)
def test_bad_arguments(build, kind, message):
    with pytest.raises(kind, match=message):
        build()
