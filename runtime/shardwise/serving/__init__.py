"""Sharded embeddings in one process: traced with FX, saved, and updated in place."""

from shardwise.serving.served import shard_for_serving
from shardwise.serving.tracing import trace
from shardwise.serving.updates import update_rows

__all__ = ["shard_for_serving", "trace", "update_rows"]
