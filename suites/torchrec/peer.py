"""TorchRec's models, built from shardwise's descriptions and weights."""

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv

CPU = torch.device("cpu")


def keyed(batch):
    return torchrec.KeyedJaggedTensor(
        list(batch.keys), batch.values, weights=batch.weights, lengths=batch.lengths
    )


def collection(tables, device=CPU, weighted=False):
    configs = [
        torchrec.EmbeddingBagConfig(
            name=table.name,
            num_embeddings=table.rows,
            embedding_dim=table.dim,
            feature_names=list(table.features),
            pooling=torchrec.PoolingType[table.pooling.upper()],
        )
        for table in tables
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted, device=device)


def sharded(tables, plan, state, learning_rate, weighted=False):
    """This rank's part of the model with the weights in `state`. Its backward takes an SGD step."""
    ranks = dist.get_world_size()
    model = collection(tables, torch.device("meta"), weighted)
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": learning_rate})
    ways = {}
    for index, table in enumerate(tables):
        ways[table.name] = {
            "table_wise": sharding_plan.table_wise(rank=index % ranks),
            "row_wise": sharding_plan.row_wise(),
            "column_wise": sharding_plan.column_wise(ranks=list(range(ranks))),
        }[plan[table.name]]
    sharder = EmbeddingBagCollectionSharder()
    placed = sharding_plan.construct_module_sharding_plan(
        model, ways, sharder=sharder, local_size=ranks, world_size=ranks, device_type="cpu"
    )
    model = sharder.shard(model, placed, ShardingEnv.from_process_group(dist.group.WORLD), CPU)
    for key, index, shard in local_shards(model):
        shard.copy_(state[key][index])
    return model


def local_shards(model):
    """Each of this rank's shards, with shardwise's key for its table and its index in that."""
    for key, value in model.state_dict().items():
        for shard in value.local_shards():
            spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
            index = tuple(slice(start, start + size) for start, size in spans)
            yield key.replace("embedding_bags.", "tables."), index, shard.tensor.detach()
