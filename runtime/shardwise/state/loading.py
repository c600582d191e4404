"""`load`: check a checkpoint through and through, and only then load it."""

import os
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from shardwise import comm
from shardwise.state import weights
from shardwise.state.checkpoint import load_pieces
from shardwise.state.entries import Unmatched, check_fits, entries_of, team_of, unmatched
from shardwise.state.folder import INDEX
from shardwise.state.full import my_values
from shardwise.state.gpu import on_the_modules_gpu
from shardwise.state.replace import replace_state
from shardwise.state.saving import local_path


@on_the_modules_gpu
def load(
    path: str | os.PathLike[str],
    module: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    strict: bool = True,
) -> Unmatched:
    """Load a checkpoint, or a file of unsharded weights. Every rank must call this.

    If it is damaged or does not fit, every rank raises and nothing is loaded. With `strict=False`,
    the module's keys may be missing or unknown, and are returned.
    """
    # Torch's checkpoint package takes a second to import.
    from shardwise.state.stored import Stored

    team = team_of(module)
    with team.all_or_none():
        source = local_path(path)
        entries = entries_of(module)
        stored = Stored(source) if (source / INDEX).exists() else None
    wanted = [
        str(source.resolve()) if stored is None else f"{INDEX} with checksum {stored.identity}",
        "no optimiser" if optimizer is None else "an optimiser",
        f"strict={bool(strict)}",
    ]
    team.require_same(wanted, "what to load")
    if stored is None:
        return _load_weights(source, module, optimizer, team, strict)

    with team.all_or_none():
        stored.verify(team)
    with team.all_or_none():
        check_fits(stored.outline(entries), entries, strict=strict)
        state = stored.read(module, entries, team, with_optimizer=optimizer is not None)
    load_pieces(module, state, optimizer, team, strict=strict)
    return unmatched(stored.outline(entries), entries)


def _load_weights(
    source: Path, module: nn.Module, optimizer: Optimizer | None, team: comm.Team, strict: bool
) -> Unmatched:
    entries = entries_of(module)
    with team.all_or_none():
        state = weights.read(source)
        if optimizer is not None:
            raise ValueError(f"{source} holds only weights. Leave the optimiser out here.")
        check_fits(state, entries, strict=strict)
        values = my_values(state, entries)
    replace_state(module, entries, values, team)
    return unmatched(state, entries)
