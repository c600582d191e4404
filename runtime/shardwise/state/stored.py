"""A checkpoint on the disk, of either version, as `load` and the next `save` see it."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise import comm
from shardwise.state import extra, parts
from shardwise.state import folder as folders
from shardwise.state.convert import to_piece
from shardwise.state.entries import has_values
from shardwise.state.storage import Place, Reader


class Stored:
    """Opening it reads only the index. No method communicates."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = folders.read_index(folder)
        self.identity = hashlib.sha256(self._index.metadata).hexdigest()[:16]
        try:
            self._reader = Reader(folder, self._index.metadata)
        except Exception as error:
            raise folders.damaged(folder, f"{folders.INDEX} cannot be read") from error
        self._root = self._find_root()

    def verify(self, team: comm.Team) -> None:
        """Check this rank's share of the files. Together, the ranks check every byte."""
        spans: dict[str, list[tuple[int, int]]] = {name: [] for name in self._index.files}
        for name, offset, length in self._reader.spans():
            spans.setdefault(name, []).append((offset, length))
        for name in sorted(spans)[team.rank :: team.size]:
            file = self._folder / name
            if not file.is_file():
                raise folders.damaged(self._folder, f"{name} is missing")
            if self._index.save is None:
                intact = _archives_are_intact(file, spans[name])
            else:
                intact = folders.checksum(file) == self._index.files.get(name)
            if not intact:
                raise folders.damaged(self._folder, f"{name} has changed, or is of another save")

    def outline(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        """The model's keys. Tensors have their shapes, but neither memory nor values."""
        outline: dict[str, Any] = dict.fromkeys(self._hollow(entries))
        for place in self._within("model"):
            blank = self._reader.blank(place)
            key = str(place[len(self._root) + 1])
            outline[key] = None if blank is None else torch.zeros((), device="cpu").expand_as(blank)
        return outline

    def read(
        self,
        module: nn.Module,
        entries: Mapping[str, Any],
        team: comm.Team,
        *,
        with_optimizer: bool,
    ) -> dict[str, Any]:
        """This rank's part, in the form of `sharded_state_dict`."""
        self._check_version()
        depth = len(self._root)
        targets = {}
        for place in self._within("model"):
            key = str(place[depth + 1])
            if key in entries:
                owner = entries[key] if has_values(key, entries[key]) else None
                targets[place] = self._target(place, owner, team)
        if with_optimizer:
            parameters = dict(module.named_parameters())
            for place in self._within("optimizer"):
                is_state = place[depth + 1] == "state"
                owner = parameters.get(str(place[depth + 2])) if is_state else None
                if owner is not None or not is_state:
                    targets[place] = self._target(place, owner, team)
        state: dict[str, Any] = {}
        model: dict[str, dict[Place, Any]] = {key: {} for key in self._hollow(entries)}
        for place, value in self._reader.read(targets).items():
            if place[depth] == "model":
                model.setdefault(str(place[depth + 1]), {})[place[depth + 2 :]] = value
            else:
                _put(state, place[depth:], value)
        state["model"] = {key: extra.unflatten(key, model[key], entries[key]) for key in model}
        return state

    def _hollow(self, entries: Mapping[str, Any]) -> list[str]:
        """The keys of extra state, such as `{}`, that leaves no trace in version 1."""
        if self._index.save is not None:
            return []
        return [key for key, entry in entries.items() if extra.is_hollow(entry)]

    def _target(
        self, place: Place, owner: torch.Tensor | None, team: comm.Team
    ) -> torch.Tensor | None:
        blank = self._reader.blank(place)
        if blank is None:
            return None
        if owner is None or blank.shape != parts.full_shape(owner):
            return torch.empty_like(blank, device="cpu")
        return to_piece(None, owner, blank.dtype, team)

    def _within(self, part: str) -> list[Place]:
        prefix = (*self._root, part)
        return [place for place in self._reader.places if place[: len(prefix)] == prefix]

    def _find_root(self) -> Place:
        """A program may have saved a `sharded_state_dict` under a key, beside state of its own."""
        places = self._reader.places
        roots = [place[:-1] for place in places if place[-1] == "version"]
        if () in roots:
            return ()
        roots = [r for r in roots if any(place[: len(r) + 1] == (*r, "model") for place in places)]
        if len(roots) != 1:
            raise ValueError(
                f"{self._folder} holds {len(roots)} states of shardwise, and load opens one. Read "
                "it with torch.distributed.checkpoint.load, into what it was saved from."
            )
        return roots[0]

    def _check_version(self) -> None:
        place = (*self._root, "version")
        version = self._reader.read({place: None})[place]
        if self._index.save is None and version != 1:
            raise folders.damaged(self._folder, f"{folders.INDEX} has lost its manifest")


def version_1_files(folder: Path) -> list[str]:
    """The data that an index with no manifest names. Raises unless a save may replace it all."""
    try:
        index = folders.read_index(folder)
    except (FileNotFoundError, ValueError):  # there is none, or it has our mark
        return []
    if index.save is not None:
        return []
    refusal = ValueError(
        f"{folder} holds a checkpoint that is not shardwise's alone, or is damaged, and a save "
        "would destroy it. Nothing was saved. Pass another folder, or remove that checkpoint."
    )
    try:
        reader = Reader(folder, index.metadata)
        version = reader.read({("version",): None})["version",]
    except Exception as error:
        raise refusal from error
    keys = {place[0] for place in reader.places}
    if version != 1 or keys - {"optimizer"} != {"version", "model"}:
        raise refusal
    return sorted({name for name, _, _ in reader.spans()})


def _archives_are_intact(file: Path, spans: list[tuple[int, int]]) -> bool:
    """Version 1 has no checksums of ours, but torch writes each item as a zip archive with some."""
    with file.open("rb") as stream:
        for offset, length in spans:
            stream.seek(offset)
            try:
                with zipfile.ZipFile(io.BytesIO(stream.read(length))) as archive:
                    # Torch can be told to leave the checksums at zero.
                    if any(member.CRC for member in archive.infolist()) and archive.testzip():
                        return False
            except Exception:
                return False
    return True


def _put(state: dict[Any, Any], place: Place, value: object) -> None:
    for step in place[:-1]:
        state = state.setdefault(step, {})
    state[place[-1]] = value
