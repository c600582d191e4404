"""shardwise and TorchRec give the same results on the same weights and batches."""

import pytest
import torch
from torch.testing import assert_close
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import shardwise as sw
from suites.torchrec import peer

SHARDINGS = ["table_wise", "row_wise", "column_wise"]
ROWS = {"clicks": 23, "likes": 23, "pages": 10}
LONGEST_BAG, LEARNING_RATE = 4, 0.1


def make_tables(pooling):
    # TorchRec wants shards whose width is a multiple of 4; 48 gives that at 1 to 4 ranks.
    return [
        sw.Table("goods", rows=23, dim=48, features=["clicks", "likes"], pooling=pooling),
        sw.Table("sites", rows=10, dim=48, features=["pages"], pooling=pooling),
    ]


def make_batch(weighted=False, keys=("pages", "clicks", "likes")):
    lengths = torch.randint(LONGEST_BAG + 1, (len(keys), 6))
    ids = [torch.randint(ROWS[key], (int(n),)) for key, n in zip(keys, lengths.sum(1), strict=True)]
    weights = torch.rand(int(lengths.sum())) if weighted else None
    return sw.JaggedBatch(list(keys), torch.cat(ids), lengths.flatten(), weights)


def loss_of(pooled):
    return sum(pooled[feature].sin().mean() for feature in ROWS)


@pytest.mark.ranks(1, 2, 4, backend="gloo", only=True)
@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_sharded_training(sharding, pooling, weighted):
    tables = make_tables(pooling)
    plan = {table.name: sharding for table in tables}
    ours = sw.shard_embeddings(sw.EmbeddingBags(tables), plan)
    theirs = peer.sharded(tables, plan, sw.full_state_dict(ours), LEARNING_RATE, weighted)
    optimiser = torch.optim.SGD(ours.parameters(), lr=LEARNING_RATE)
    for _ in range(3):
        batch = make_batch(weighted)
        pooled, expected = ours(batch), theirs(peer.keyed(batch)).wait().to_dict()
        assert_close(pooled, expected)
        loss_of(expected).backward()
        loss_of(pooled).backward()
        optimiser.step()
        optimiser.zero_grad()
    state = sw.full_state_dict(ours)
    for key, index, shard in peer.local_shards(theirs):
        assert_close(state[key][index], shard)


def position_weighted():
    """Our unsharded model and TorchRec's, and their parameters side by side."""
    tables = make_tables("sum")
    ours = sw.EmbeddingBags(tables, {feature: sw.PositionWeights(LONGEST_BAG) for feature in ROWS})
    bags = peer.collection(tables, weighted=True)
    positions = PositionWeightedModuleCollection(dict.fromkeys(ROWS, LONGEST_BAG))
    pairs = [(ours.tables[t.name].weight, bags.embedding_bags[t.name].weight) for t in tables]
    pairs += [(ours.processors[f].weight, positions.position_weights[f]) for f in ROWS]
    for mine, other in pairs:
        other.detach().copy_(mine.detach().normal_())
    return ours, FeatureProcessedEmbeddingBagCollection(bags, positions), pairs


def test_position_weights_and_their_gradients():
    torch.manual_seed(0)
    ours, theirs, pairs = position_weighted()
    batch = make_batch()
    pooled, expected = ours(batch), theirs(peer.keyed(batch)).to_dict()
    assert_close(pooled, expected)
    (loss_of(pooled) + loss_of(expected)).backward()
    for mine, other in pairs:
        assert_close(mine.grad.to_dense(), other.grad)


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("size", [1, 3, 4])
def test_the_served_graph(sharding, size):
    torch.manual_seed(0)
    ours, theirs, _ = position_weighted()
    plan = dict.fromkeys(ours.tables, sharding)
    graph = sw.trace(sw.shard_for_serving(ours, plan, world_size=size))
    batch = make_batch()
    assert_close(graph(batch), theirs(peer.keyed(batch)).to_dict())
