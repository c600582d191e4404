"""Layouts of sharded parameters, and the state dicts and checkpoints that are built on them."""

from shardwise.state.checkpoint import load_sharded_state_dict, sharded_state_dict
from shardwise.state.entries import team_of
from shardwise.state.full import full_state_dict, load_full_state_dict
from shardwise.state.gpu import compute_device, on_the_modules_gpu
from shardwise.state.hooks import watch_state_dict
from shardwise.state.layout import Box, Layout, layout_of, layouts_of, set_layout
from shardwise.state.loading import load
from shardwise.state.saving import save

__all__ = [
    "Box",
    "Layout",
    "compute_device",
    "full_state_dict",
    "layout_of",
    "layouts_of",
    "load",
    "load_full_state_dict",
    "load_sharded_state_dict",
    "on_the_modules_gpu",
    "save",
    "set_layout",
    "sharded_state_dict",
    "team_of",
    "watch_state_dict",
]
