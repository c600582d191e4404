"""Data-parallel training in which each rank keeps a shard of every parameter."""

from shardwise.params.clip import clip_grad_norm_
from shardwise.params.shard import shard_module
from shardwise.params.summon import summon_full_params
from shardwise.params.unit import no_sync

__all__ = ["clip_grad_norm_", "no_sync", "shard_module", "summon_full_params"]
