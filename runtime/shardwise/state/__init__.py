"""Layouts of sharded parameters, and the state dicts and checkpoints that are built on them."""

from shardwise.state.layout import Box, Layout, layout_of, set_layout

__all__ = ["Box", "Layout", "layout_of", "set_layout"]
