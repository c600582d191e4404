"""Embedding tables: the unsharded model, and the form of it that trains on many ranks."""

from shardwise.embeddings.bags import EmbeddingBags
from shardwise.embeddings.batch import JaggedBatch
from shardwise.embeddings.processors import PositionWeights
from shardwise.embeddings.sharding import shard_embeddings
from shardwise.embeddings.tables import Table

__all__ = ["EmbeddingBags", "JaggedBatch", "PositionWeights", "Table", "shard_embeddings"]
