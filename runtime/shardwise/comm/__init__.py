"""Collectives on flat tensors whose shares may be uneven or empty, and agreement on bad input."""

from shardwise.comm.agreement import all_or_none, checksum, on_gpu, require_same, transport_device
from shardwise.comm.collectives import all_gather, all_reduce, exchange, reduce_scatter
from shardwise.comm.pending import Pending
from shardwise.comm.team import Axis, Team

__all__ = [
    "Axis",
    "Pending",
    "Team",
    "all_gather",
    "all_or_none",
    "all_reduce",
    "checksum",
    "exchange",
    "on_gpu",
    "reduce_scatter",
    "require_same",
    "transport_device",
]
