"""`save`: write a checkpoint, all or nothing. docs/checkpoints.md describes the format."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardwise import comm
from shardwise.state import folder as folders
from shardwise.state import optimizer as optimizer_state
from shardwise.state.convert import plain_copy, to_piece
from shardwise.state.entries import entries_of, has_values, team_of
from shardwise.state.gpu import on_the_modules_gpu
from shardwise.state.piece import Piece


@on_the_modules_gpu
def save(
    path: str | os.PathLike[str], module: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Write a checkpoint to the folder `path`, to load at any rank count. Every rank calls this.

    Whatever interrupts it, the folder holds the checkpoint that it had before, or the new one.
    """
    # Torch's checkpoint package takes a second to import.
    from shardwise.state import storage, stored

    team = team_of(module)
    with team.all_or_none():
        folder = local_path(path)
        entries = entries_of(module)
    team.require_same(
        [*entries, "no optimiser" if optimizer is None else "an optimiser"], "what to save"
    )
    values = _values(module, entries, optimizer, team)
    if team.rank != 0:
        values = {place: value for place, value in values.items() if isinstance(value, Piece)}

    first, name = team.rank == 0, ""
    with team.all_or_none():
        if first:
            name = folders.begin(folder, stored.version_1_files(folder))
    try:
        name = team.from_first(name)
        with team.all_or_none():
            _check_shared(folder, name)
            written = storage.write(folder, name, values, team.rank)
        everyone = team.to_first(written)
        with team.all_or_none():
            if first:
                files = {file: sha for each in everyone for file, sha in each.files.items()}
                folders.commit(folder, name, storage.describe(everyone), files)
                _remove_older(folder)
    except Exception:
        if first:
            with contextlib.suppress(OSError):  # the next save tries again
                folders.sweep(folder, only=name)
        raise


def local_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Got a {type(path).__name__} as the path. Pass the path, then the module.")
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"{path!r} is not a path. Pass one in a file system that all ranks share.")
    return Path(path).expanduser()


def _values(
    module: nn.Module, entries: dict[str, Any], optimizer: Optimizer | None, team: comm.Team
) -> dict[tuple[str | int, ...], Any]:
    """Each value to store, by its place. Tensors on the CPU are not copied."""
    values: dict[tuple[str | int, ...], Any] = {("version",): folders.VERSION}
    for key, entry in entries.items():
        if has_values(key, entry):
            values["model", key] = to_piece(entry, entry, entry.dtype, team, copy=False)
        else:
            values["model", key] = plain_copy(entry)
    if optimizer is not None:
        saved = optimizer_state.save(module, optimizer, team, to_load_into=False)
        for name, state in saved.pop("state").items():
            for key, piece in state.items():
                values["optimizer", "state", name, key] = piece
        for key, value in (saved | {"class": type(optimizer).__name__}).items():
            values["optimizer", key] = value
    return values


def _check_shared(folder: Path, name: str) -> None:
    # Listing a folder also makes a network file system look at it again.
    if not folder.is_dir() or name not in os.listdir(folder):
        raise FileNotFoundError(
            f"{folder} is not the folder that the first rank saves to, or another save to it has "
            "begun. Nothing was saved. Pass one folder that these ranks share with no others."
        )


def _remove_older(folder: Path) -> None:
    try:
        folders.sweep(folder)
    except OSError as error:
        warnings.warn(
            f"The checkpoint is saved, but older data remains in {folder}: {error}. "
            "The next save tries to remove it again.",
            stacklevel=4,
        )
