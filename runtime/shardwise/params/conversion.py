"""Keep a module sharded through `to_empty`, `to` and their like, under `mesh=`.

Torch converts a `ShardedTensor` parameter by swapping in a new one, attributes and all.
"""

import functools
from typing import Any

import torch
from torch import nn

from shardwise.params.offload import to_rest
from shardwise.params.options import Options
from shardwise.params.rows import RowLayout, row_layout
from shardwise.params.slots import slots_of
from shardwise.params.torch_private import convert, intercept_conversion
from shardwise.state import set_layout


def keep_sharded(module: nn.Module, options: Options) -> None:
    intercept_conversion(module, functools.partial(_convert, module, options))


def _convert(module: nn.Module, options: Options, *args: Any, **kwargs: Any) -> nn.Module:
    layouts = {slot.parameter: row_layout(slot.parameter) for slot in slots_of(module)}
    try:
        convert(module, *args, **kwargs)
    finally:
        for parameter, layout in layouts.items():
            set_layout(parameter, layout)
    if options.cpu_offload:
        # One device is named for all, but shards rest on the CPU and buffers do not.
        for parameter, layout in layouts.items():
            if not (parameter.is_meta or layout.summoned):
                _offload(parameter, layout)
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_meta:
                setattr(module, name, buffer.to(options.device))
    return module


def _offload(parameter: nn.Parameter, layout: RowLayout) -> None:
    def resting(tensor: torch.Tensor) -> torch.Tensor:
        rows = layout.rows(tensor)
        unpinned = layout.options.device.type == "cuda" and not rows.is_pinned()
        return layout.at_rest(to_rest(rows, layout.options, copy=unpinned))

    grad = parameter.grad
    layout.exchange(parameter, resting(parameter))
    parameter.grad = None if grad is None else resting(grad)
