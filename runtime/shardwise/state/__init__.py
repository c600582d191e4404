"""Layouts of sharded parameters, and the state dicts and checkpoints that are built on them."""

from shardwise.state.checkpoint import load_sharded_state_dict, sharded_state_dict
from shardwise.state.entries import group_of
from shardwise.state.full import full_state_dict, load_full_state_dict
from shardwise.state.layout import Box, Layout, layout_of, set_layout

__all__ = [
    "Box",
    "Layout",
    "full_state_dict",
    "group_of",
    "layout_of",
    "load_full_state_dict",
    "load_sharded_state_dict",
    "set_layout",
    "sharded_state_dict",
]
