"""State dicts as the unsharded model would have them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise import comm
from shardwise.state import parts
from shardwise.state.entries import (
    Unmatched,
    check_fits,
    entries_of,
    has_values,
    team_of,
    unmatched,
)
from shardwise.state.gpu import on_the_modules_gpu
from shardwise.state.replace import replace_state


@on_the_modules_gpu
def full_state_dict(module: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Return a copy of the unsharded model's state dict, on the CPU. Every rank must call this.

    With `rank0_only`, the other ranks get an empty dict. Buffers are the calling rank's own.
    """
    keep = team_of(module).rank == 0 or not rank0_only
    state = entries_of(module)
    copies: dict[torch.Tensor, torch.Tensor | None] = {}  # so that tied weights stay tied
    for key, entry in state.items():
        if not isinstance(entry, torch.Tensor):
            state[key] = copy.deepcopy(entry)
            continue
        if entry not in copies:
            copies[entry] = parts.assemble(entry, keep=keep, rank0_only=rank0_only)
        state[key] = copies[entry]
    return state if keep else {}


@on_the_modules_gpu
def load_full_state_dict(
    module: nn.Module, state: Mapping[str, Any], *, strict: bool = True
) -> Unmatched:
    """Load an unsharded state dict. Every rank must call this.

    Each passes the same state, or rank 0 does and all the others pass an empty dict. If it does
    not fit on some rank, every rank raises and nothing is loaded. With `strict=False`, keys may be
    missing or unknown, and are returned.
    """
    team = team_of(module)
    from_rank0 = _only_rank0_has(state, team)
    with team.all_or_none():
        entries = entries_of(module)
        if not from_rank0 or team.rank == 0:
            check_fits(state, entries, strict=strict)
    if from_rank0:
        keys = team.from_first(list(state))
        values = {
            key: _from_first(state.get(key), entry, team)
            for key, entry in entries.items()
            if key in keys
        }
    else:
        keys = list(state)
        if team.size > 1:
            team.require_same(_outline(state, entries), "the state to load")
        values = my_values(state, entries)
    replace_state(module, entries, values, team)
    return unmatched(keys, entries)


def my_values(state: Mapping[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    """What this rank keeps of an unsharded state that fits."""
    return {
        key: parts.cut(state[key], entry) if has_values(key, entry) else state[key]
        for key, entry in entries.items()
        if key in state
    }


def _only_rank0_has(state: object, team: comm.Team) -> bool:
    empty = isinstance(state, Mapping) and not state
    votes = torch.tensor([int(team.rank != 0 and not empty)], device=team.device)
    return not team.sum_(votes).item() and team.size > 1


def _outline(state: Mapping[str, Any], entries: Mapping[str, Any]) -> list[str]:
    """What ranks must agree on. Each may have buffers of its own, such as batch statistics."""
    return [
        f"{key} with checksum {comm.checksum(state[key]):08x}" if parts.is_sharded(entry) else key
        for key, entry in entries.items()
        if key in state
    ]


def _from_first(value: Any, entry: Any, team: comm.Team) -> Any:
    if not parts.is_sharded(entry):
        return team.from_first(value)
    whole = torch.empty(parts.full_shape(entry), dtype=entry.dtype, device=team.device)
    if team.rank == 0:
        whole.copy_(value.detach())
    # A copy, so that only one whole tensor is alive at a time.
    mine = parts.values_of(parts.cut(team.broadcast_(whole), entry), entry)
    return parts.like(entry, mine.to("cpu", copy=True))
