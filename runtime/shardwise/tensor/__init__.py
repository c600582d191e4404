"""Tensors that are laid out over a device mesh and compute what the whole tensor would."""

from shardwise.tensor import bypasses  # noqa: F401  (importing it registers its kernels)
from shardwise.tensor.placements import Partial, Replicate, Shard
from shardwise.tensor.sharded_tensor import ShardedTensor, distribute

__all__ = ["Partial", "Replicate", "Shard", "ShardedTensor", "distribute"]
