"""Shard parameters, tensors and embeddings, with the unsharded program's results.

Only the names listed here are public.
"""

from shardwise import guards
from shardwise.embeddings import (
    EmbeddingBags,
    JaggedBatch,
    PositionWeights,
    Table,
    shard_embeddings,
)
from shardwise.params import clip_grad_norm_, no_sync, shard_module, summon_full_params
from shardwise.serving import shard_for_serving, trace, update_rows
from shardwise.state import (
    full_state_dict,
    load,
    load_full_state_dict,
    load_sharded_state_dict,
    save,
    sharded_state_dict,
)
from shardwise.tensor import Partial, Replicate, Shard, ShardedTensor, distribute

__all__ = [
    "EmbeddingBags",
    "JaggedBatch",
    "Partial",
    "PositionWeights",
    "Replicate",
    "Shard",
    "ShardedTensor",
    "Table",
    "clip_grad_norm_",
    "distribute",
    "full_state_dict",
    "load",
    "load_full_state_dict",
    "load_sharded_state_dict",
    "no_sync",
    "save",
    "shard_embeddings",
    "shard_for_serving",
    "shard_module",
    "sharded_state_dict",
    "summon_full_params",
    "trace",
    "update_rows",
]

guards.install()
