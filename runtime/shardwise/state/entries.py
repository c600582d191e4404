"""A module's state, entry by entry, and the checks that come before any of it is replaced."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise import comm
from shardwise.state.layout import layout_of
from shardwise.state.parts import full_shape, holders, is_sharded
from shardwise.tensor import ShardedTensor


class Unmatched(NamedTuple):
    """What a load with `strict=False` passed over."""

    missing_keys: list[str]  # entries that got no values, not even through a tie
    unexpected_keys: list[str]


def team_of(module: nn.Module) -> comm.Team:
    """The most ranks that share any tensor of the module. If nothing is sharded, all ranks."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Got a {type(module).__name__} as the module. Pass a torch.nn.Module.")
    for name, parameter in module.named_parameters():
        layout = layout_of(parameter)
        known = is_sharded(parameter) or type(parameter) is nn.Parameter
        if not (known and isinstance(parameter, nn.Parameter)):
            raise TypeError(
                f"{name} is a {type(parameter).__name__}, not a plain Parameter, so its shards are "
                "unknown. Call this outside forward, on a module with no tensor subclasses."
            )
        if layout is not None and layout.summoned:
            raise RuntimeError(
                f"{name} is inside summon_full_params, and this needs its shards. "
                "Call it after the block."
            )
    teams = filter(None, map(holders, (*module.parameters(), *module.buffers())))
    return max(teams, key=lambda team: team.size, default=None) or comm.Team.of(None)


def entries_of(module: nn.Module) -> dict[str, Any]:
    """The module's state dict, with the parameters and buffers themselves."""
    entries = module.state_dict(keep_vars=True)
    for key, entry in entries.items():
        if has_values(key, entry) and entry.is_meta:
            raise ValueError(
                f"{key} is on 'meta', where it can hold no values. "
                "Call module.to_empty(device=...) first."
            )
    return entries


def has_values(key: str, entry: object) -> bool:
    """False for a module's extra state, which may be anything, and may change shape."""
    return isinstance(entry, torch.Tensor) and key.rpartition(".")[2] != "_extra_state"


def check_fits(state: object, entries: Mapping[str, Any], *, strict: bool = True) -> None:
    """Raise unless `state` has the module's keys, and tensors of the unsharded shapes.

    Without `strict`, one key in common is enough.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"The state is a {type(state).__name__}. Pass a state dict.")
    faults = []
    if strict or not any(key in state for key in entries):
        faults += [f"{key} is missing" for key in entries if key not in state]
        faults += [f"{key} is not in the module" for key in state if key not in entries]
    for key, entry in entries.items():
        if key in state and has_values(key, entry):
            faults += misfit(key, state[key], full_shape(entry))
    if not faults:
        return
    more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
    advice = "Pass the state of a model with the same structure."
    lacks_only_ties = not unmatched(state, entries).missing_keys
    if strict and lacks_only_ties and any(key not in state for key in entries):
        advice = "What is missing is tied to what is there, so pass strict=False."
    raise ValueError(
        f"The state does not fit the module: {'; '.join(faults[:5])}{more}. "
        f"Nothing was loaded. {advice}"
    )


def unmatched(keys: Collection[str], entries: Mapping[str, Any]) -> Unmatched:
    filled = {id(entry) for key, entry in entries.items() if key in keys and has_values(key, entry)}
    return Unmatched(
        [key for key, entry in entries.items() if key not in keys and id(entry) not in filled],
        [key for key in keys if key not in entries],
    )


def misfit(key: str, value: object, shape: tuple[int, ...]) -> list[str]:
    """Why `value` cannot be loaded as a tensor of this shape; empty if it can."""
    if not isinstance(value, torch.Tensor):
        return [f"{key} is a {type(value).__name__}, not a tensor"]
    if isinstance(value, ShardedTensor):
        return [f"{key} is a ShardedTensor, which is for the module's own load_state_dict"]
    if value.shape != shape:
        return [f"{key} has shape {list(value.shape)}, not {list(shape)}"]
    if value.is_meta or value.layout != torch.strided:
        return [f"{key} is sparse or on 'meta'"]
    return []
