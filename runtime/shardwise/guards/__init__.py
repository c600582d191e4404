"""Stop torch's own tools from taking a plain shard for the whole parameter.

A plain shard cannot speak for itself, so these hook into torch, for the whole process. They do
nothing about parameters that have no layout.
"""

from shardwise.guards import ddp, optimizers, scaler


def install() -> None:
    ddp.install()
    optimizers.install()
    scaler.install()
