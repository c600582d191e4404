"""The files of a checkpoint, and the one rename that turns an old checkpoint into a new one.

    .metadata            the index: torch's metadata, then a manifest of the files, then a checksum
    save-<id>/           the data of one save, which is never written again
    save-<id>.pending    the next index, from the start of that save until it replaces `.metadata`
    save-<id>.replaces   the files of the index before it, from then until they are removed

Torch reads the metadata and ignores what follows it, so its own tools open the folder too.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import struct
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

INDEX = ".metadata"
VERSION = 2

_UNFINISHED = re.compile(r"(save-[0-9a-f]{32})\.(pending|replaces)")
_DATA = re.compile(r"(save-[0-9a-f]{32}/)?__\d+_\d+\.distcp")
# The index ends with the manifest's length, the SHA-256 of all before the length, and a mark.
_MARK = b"shardwise"
_END = struct.Struct(f"<Q32s{len(_MARK)}s")


@dataclass(frozen=True)
class Index:
    """What `.metadata` holds. Version 1 has no manifest, and so no save and no files."""

    metadata: bytes
    save: str | None
    files: dict[str, str]  # the SHA-256 of each, by its path within the folder


def damaged(folder: Path, fault: str) -> ValueError:
    return ValueError(
        f"The checkpoint in {folder} is damaged: {fault}. Nothing was loaded. "
        "Restore it from a copy, or load another."
    )


def read_index(folder: Path) -> Index:
    content = (folder / INDEX).read_bytes()
    if not content.endswith(_MARK) or len(content) < _END.size:
        return Index(content, None, {})
    body = content[: -_END.size]
    length, checksum, _ = _END.unpack(content[-_END.size :])
    if hashlib.sha256(body).digest() != checksum or not 0 < length <= len(body):
        raise damaged(folder, f"{INDEX} does not match its checksum")
    try:
        manifest = json.loads(body[-length:])
        version = manifest["version"]
    except (ValueError, TypeError) as error:
        raise damaged(folder, f"the manifest in {INDEX} cannot be read") from error
    if version != VERSION:
        raise ValueError(
            f"The checkpoint in {folder} has format version {version!r}, but this release reads "
            f"versions 1 and {VERSION}. Upgrade the rankwise distribution."
        )
    return Index(body[:-length], manifest["save"], manifest["files"])


def checksum(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def begin(folder: Path, version_1_files: Sequence[str] = ()) -> str:
    """Make room for a new save, and return its name."""
    folder.mkdir(parents=True, exist_ok=True)
    # What interrupted saves have left could otherwise fill the disk before one succeeds.
    sweep(folder)
    save = f"save-{uuid.uuid4().hex}"
    _pending(folder, save).touch()
    older = list(version_1_files)
    with contextlib.suppress(FileNotFoundError, ValueError):  # no index, or one that names nothing
        older += read_index(folder).files
    _replaces(folder, save).write_text("\n".join(older))
    (folder / save).mkdir()
    return save


def commit(folder: Path, save: str, metadata: bytes, files: dict[str, str]) -> None:
    """Make the save the folder's checkpoint. Its files must be on the disk already."""
    pending = _pending(folder, save)
    if not pending.exists():
        raise RuntimeError(
            f"Another save to {folder} began during this one, which was dropped. "
            "Give each group of ranks a folder of its own."
        )
    for name in files:
        if not (folder / name).exists():
            raise FileNotFoundError(
                f"Another rank wrote {name}, but it is not in {folder} on the first rank. "
                "Nothing was saved. Pass one folder that all ranks share."
            )
    manifest = json.dumps({"version": VERSION, "save": save, "files": files}).encode()
    body = metadata + manifest
    # This mode makes no file, so a save that another has swept away cannot commit.
    with pending.open("r+b") as stream:
        stream.write(body + _END.pack(len(manifest), hashlib.sha256(body).digest(), _MARK))
        stream.flush()
        os.fsync(stream.fileno())
    _sync(folder / save)
    _sync(folder)
    pending.replace(folder / INDEX)
    _sync(folder)


def sweep(folder: Path, only: str | None = None) -> None:
    """Clear up after every unfinished save, or `only` one. Other files stay.

    If a save has become the checkpoint, the data that it replaced goes. If not, its own does.
    """
    saves = {match[1] for match in map(_UNFINISHED.fullmatch, os.listdir(folder)) if match}
    if only is not None:
        saves &= {only}
    # Once its pending index is gone, a save that is not the checkpoint can never become it.
    for save in sorted(saves):
        if _pending(folder, save).exists():
            _pending(folder, save).unlink(missing_ok=True)
    try:
        current = read_index(folder).save
    except FileNotFoundError:
        current = None
    except ValueError:  # it does not say which data is its own
        return
    for save in sorted(saves):
        if save == current:
            _remove_replaced(folder, save)
        elif (folder / save).exists():
            shutil.rmtree(folder / save)
        _replaces(folder, save).unlink(missing_ok=True)


def _remove_replaced(folder: Path, save: str) -> None:
    try:
        names = _replaces(folder, save).read_text().splitlines()
    except FileNotFoundError:  # another save has cleared up
        return
    files = [folder / name for name in names if _DATA.fullmatch(name)]
    for file in files:
        file.unlink(missing_ok=True)
    for older in {file.parent for file in files} - {folder}:
        if older.exists() and not os.listdir(older):
            older.rmdir()


def _replaces(folder: Path, save: str) -> Path:
    return folder / f"{save}.replaces"


def _pending(folder: Path, save: str) -> Path:
    return folder / f"{save}.pending"


def _sync(folder: Path) -> None:
    """Put the folder's list of names on the disk, so that a power cut keeps our order of steps."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
