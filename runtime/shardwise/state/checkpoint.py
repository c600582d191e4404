"""State dicts for `torch.distributed.checkpoint`, which can be loaded at any rank count.

Checkpoints are stored data, and docs/checkpoints.md describes their format. These state dicts are
version 1 for good: `torch.distributed.checkpoint.load` would miss a new key in an old checkpoint.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise import comm
from shardwise.state import optimizer as optimizer_state
from shardwise.state.convert import from_piece, to_piece
from shardwise.state.entries import check_fits, entries_of, has_values, team_of
from shardwise.state.gpu import on_the_modules_gpu
from shardwise.state.replace import replace_state

VERSION = 1


@on_the_modules_gpu
def sharded_state_dict(module: nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Return a copy of this rank's state, to save or to load into. Every rank must call this.

    Its values are opaque. Pass it to `torch.distributed.checkpoint.save`; or to that package's
    `load`, and then to `load_sharded_state_dict`.
    """
    team = team_of(module)
    model = {
        key: to_piece(entry, entry, entry.dtype, team)
        if has_values(key, entry)
        else copy.deepcopy(entry)
        for key, entry in entries_of(module).items()
    }
    state: dict[str, Any] = {"version": VERSION, "model": model}
    if optimizer is not None:
        state["optimizer"] = optimizer_state.save(module, optimizer, team, to_load_into=True)
    return state


@on_the_modules_gpu
def load_sharded_state_dict(
    module: nn.Module, state: Mapping[str, Any], optimizer: Optimizer | None = None
) -> None:
    """Load what `sharded_state_dict` returned. Every rank must call this.

    If it does not fit on some rank, every rank raises and nothing is loaded.
    """
    team = team_of(module)
    with team.all_or_none():
        _check_version(state)
    load_pieces(module, state, optimizer, team, strict=True)


def load_pieces(
    module: nn.Module,
    state: Mapping[str, Any],
    optimizer: Optimizer | None,
    team: comm.Team,
    *,
    strict: bool,
) -> None:
    """Check a state of any version against the module and optimiser, and load it."""
    prepared = None
    with team.all_or_none():
        entries, model = entries_of(module), state["model"]
        check_fits(model, entries, strict=strict)
        values = {
            key: from_piece(key, model[key], entry) if has_values(key, entry) else model[key]
            for key, entry in entries.items()
            if key in model
        }
        if optimizer is not None:
            prepared = optimizer_state.prepare(module, optimizer, state.get("optimizer"))
    replace_state(module, entries, values, team, optimizer, prepared)


def _check_version(state: object) -> None:
    if not (isinstance(state, Mapping) and "version" in state and "model" in state):
        raise ValueError(
            "The state has no 'version' or no 'model', so it is not from sharded_state_dict. "
            "For a plain state dict, use load_full_state_dict."
        )
    if state["version"] != VERSION:
        raise ValueError(
            f"The checkpoint has format version {state['version']!r}, but load_sharded_state_dict "
            f"reads version {VERSION}. Open it with shardwise.load."
        )
