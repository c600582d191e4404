"""Per-rank feature processors survive FX.

A model sharded on `meta` gave every rank the same processor object. FX names modules by identity,
so only rank 0's stayed in the graph. Outputs still looked right, so these tests read the graph.
"""

import pytest
import torch
from torch.testing import assert_close

import shardwise as sw

pytestmark = pytest.mark.ranks(1, 2, 3, 4)

ROWS_A_RANK, COLUMNS_A_RANK = 3, 2


@pytest.fixture(params=["meta", "real"])
def device(request, rank_device):
    """Where the model is when it is sharded and traced."""
    return "meta" if request.param == "meta" else rank_device


def model(world_size, device):
    rows, dim = ROWS_A_RANK * world_size, COLUMNS_A_RANK * world_size
    table = sw.Table("items", rows=rows, dim=dim, features=["clicks"])
    bags = sw.EmbeddingBags([table], processors={"clicks": sw.PositionWeights(3)}, device=device)
    torch.nn.init.uniform_(bags.processors["clicks"].weight, 1, 2)
    return bags


def blocks_touched(rank, sharding, world_size):
    """Which of the output's elements `rank` computes, when sample r asks for rank r's rows."""
    mask = torch.zeros(world_size, COLUMNS_A_RANK * world_size, dtype=torch.bool)
    if sharding == "row_wise":
        mask[rank] = True
    else:
        mask[:, rank * COLUMNS_A_RANK : (rank + 1) * COLUMNS_A_RANK] = True
    return mask


@pytest.mark.parametrize("sharding", ["row_wise", "column_wise"])
def test_each_rank_applies_its_own_processor(world_size, device, sharding, rank_device):
    plan = {"items": sharding}
    graph = sw.trace(sw.shard_for_serving(model(world_size, device), plan, world_size=world_size))

    called = [node.target for node in graph.graph.find_nodes(op="call_module")]
    expected = [f"ranks.{rank}.processors.clicks" for rank in range(world_size)]
    assert called == expected, "the graph lost a rank's processor"

    real = model(world_size, rank_device)
    state = sw.shard_for_serving(real, plan, world_size=world_size).state_dict()
    graph.load_state_dict(state, assign=True)
    ids = torch.arange(ROWS_A_RANK * world_size)
    batch = sw.JaggedBatch(["clicks"], ids, torch.full((world_size,), ROWS_A_RANK))
    before = graph(batch)["clicks"]
    assert_close(before, real(batch)["clicks"])

    changed = min(1, world_size - 1)
    graph.get_parameter(f"ranks.{changed}.processors.clicks.weight").mul_(2)
    touched = blocks_touched(changed, sharding, world_size).to(rank_device)
    assert_close(graph(batch)["clicks"], torch.where(touched, 2 * before, before))


def test_a_processor_given_for_many_tables_is_called_on_each_tables_rank(world_size, device):
    names = [f"t{rank}" for rank in range(world_size)]
    tables = [sw.Table(name, rows=4, dim=2, features=[f"{name}_ids"]) for name in names]
    processors = dict.fromkeys((f"{name}_ids" for name in names), sw.PositionWeights(3))
    bags = sw.EmbeddingBags(tables, processors=processors, device=device)
    plan = dict.fromkeys(names, "table_wise")
    graph = sw.trace(sw.shard_for_serving(bags, plan, world_size=world_size))

    called = [node.target for node in graph.graph.find_nodes(op="call_module")]
    expected = [f"ranks.{rank}.processors.t{rank}_ids" for rank in range(world_size)]
    assert called == expected, "the graph lost a rank's processor"
