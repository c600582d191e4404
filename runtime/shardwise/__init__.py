"""Shard parameters, tensors and embeddings, with the unsharded program's results."""

import importlib
from typing import Any

_HOMES = {
    "params": "shard_module summon_full_params no_sync clip_grad_norm_",
    "state": "full_state_dict load_full_state_dict sharded_state_dict load_sharded_state_dict",
    "tensor": "distribute Shard Replicate Partial ShardedTensor",
    "embeddings": "Table EmbeddingBags PositionWeights JaggedBatch shard_embeddings",
    "serving": "shard_for_serving trace update_rows",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"shardwise.{home}"), name)
    raise AttributeError(name)
