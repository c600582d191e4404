"""A module's state, entry by entry, and the checks that come before any of it is replaced."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise import comm
from shardwise.state.layout import layout_of


def group_of(module: nn.Module) -> dist.ProcessGroup | None:
    """The widest group over which a parameter of the module is sharded."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Got a {type(module).__name__} as the module. Pass a torch.nn.Module.")
    layouts = []
    for name, parameter in module.named_parameters():
        layout = layout_of(parameter)
        if layout is None and type(parameter) is not nn.Parameter:
            raise TypeError(
                f"{name} is a {type(parameter).__name__}, not a plain Parameter, so its shards are "
                "unknown. Call this outside forward, on a module with no tensor subclasses."
            )
        if layout is None:
            continue
        if layout.summoned:
            raise RuntimeError(
                f"{name} is inside summon_full_params, and this needs its shards. "
                "Call it after the block."
            )
        layouts.append(layout)
    return max(layouts, key=lambda layout: len(layout.boxes)).group if layouts else None


def checked_together(group: dist.ProcessGroup | None) -> contextlib.AbstractContextManager[None]:
    """`comm.all_or_none`, for functions that also serve a program with no process group."""
    return comm.all_or_none(group) if dist.is_initialized() else contextlib.nullcontext()


def full_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return layout.shape if (layout := layout_of(tensor)) else tuple(tensor.shape)


def check_fits(state: object, entries: Mapping[str, Any]) -> None:
    """Raise unless `state` has the module's keys, and tensors of the unsharded shapes."""
    if not isinstance(state, Mapping):
        raise TypeError(f"The state is a {type(state).__name__}. Pass a state dict.")
    faults = [f"{key} is missing" for key in entries if key not in state]
    faults += [f"{key} is not in the module" for key in state if key not in entries]
    for key, entry in entries.items():
        # A module's extra state may be anything, and may change shape.
        if key in state and isinstance(entry, torch.Tensor) and not is_extra_state(key):
            faults += misfit(key, state[key], full_shape(entry))
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ValueError(
            f"The state does not fit the module: {'; '.join(faults[:5])}{more}. "
            "Nothing was loaded. Pass the state of a model with the same structure."
        )


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def misfit(key: str, value: object, shape: tuple[int, ...]) -> list[str]:
    """Why `value` cannot be loaded as a tensor of this shape; empty if it can."""
    if not isinstance(value, torch.Tensor):
        return [f"{key} is a {type(value).__name__}, not a tensor"]
    if value.shape != shape:
        return [f"{key} has shape {list(value.shape)}, not {list(shape)}"]
    if value.is_meta or value.layout != torch.strided:
        return [f"{key} is sparse or on 'meta'"]
    return []


def local_part(whole: torch.Tensor, entry: torch.Tensor) -> torch.Tensor:
    """What this rank keeps of `whole`, shaped like `entry`."""
    if (layout := layout_of(entry)) is None:
        return whole
    box = layout.box
    return whole.new_empty(entry.shape) if box is None else box.of(whole).reshape(entry.shape)
