"""State dicts for `torch.distributed.checkpoint`, which can be loaded at any rank count.

Checkpoints are stored data. docs/sharding-parameters.md describes the format; to change it, raise
`VERSION` and go on reading the old ones.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.state import optimizer as optimizer_state
from shardwise.state.convert import from_piece, to_piece
from shardwise.state.entries import check_fits, checked_together, group_of, is_extra_state

VERSION = 1


def sharded_state_dict(module: nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Return a copy of this rank's state, to save or to load into. Every rank must call this.

    Its values are opaque. Pass it to `torch.distributed.checkpoint.save`; or to that package's
    `load`, and then to `load_sharded_state_dict`.
    """
    group = group_of(module)
    model = {
        key: to_piece(entry, entry, entry.dtype, group)
        if _is_values(key, entry)
        else copy.deepcopy(entry)
        for key, entry in module.state_dict(keep_vars=True).items()
    }
    state: dict[str, Any] = {"version": VERSION, "model": model}
    if optimizer is not None:
        state["optimizer"] = optimizer_state.save(module, optimizer, group)
    return state


def load_sharded_state_dict(
    module: nn.Module, state: Mapping[str, Any], optimizer: Optimizer | None = None
) -> None:
    """Load what `sharded_state_dict` returned. Every rank must call this.

    If it does not fit on some rank, every rank raises and nothing is loaded.
    """
    group = group_of(module)
    entries = module.state_dict(keep_vars=True)
    with checked_together(group):
        _check_version(state)
        check_fits(state["model"], entries)
        for key, entry in entries.items():
            value = state["model"][key]
            entries[key] = from_piece(key, value, entry) if _is_values(key, entry) else value
        if optimizer is not None:
            prepared = optimizer_state.prepare(module, optimizer, state.get("optimizer"))
    module.load_state_dict(entries)
    if optimizer is not None:
        optimizer.load_state_dict(prepared)


def _is_values(key: str, entry: object) -> bool:
    return isinstance(entry, torch.Tensor) and not is_extra_state(key)


def _check_version(state: object) -> None:
    if not (isinstance(state, Mapping) and "version" in state and "model" in state):
        raise ValueError(
            "The state has no 'version' or no 'model', so it is not from sharded_state_dict. "
            "For a plain state dict, use load_full_state_dict."
        )
    if state["version"] != VERSION:
        raise ValueError(
            f"The checkpoint has format version {state['version']!r}, but this release reads "
            f"version {VERSION}. Upgrade the rankwise distribution."
        )
