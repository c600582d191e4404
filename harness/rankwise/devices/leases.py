"""Leases GPUs among all the test runs on a machine.

Each GPU has two locks. A request first takes the *queue* lock of every GPU that it could use, in
order of name, and keeps them while it collects *use* locks. So only one request at a time collects
from any GPU, which rules out deadlock, and later requests cannot slip past a big one. A shared
lease also takes one of a few *place* locks, so that many workers cannot exhaust a GPU's memory.

Runs of different versions meet in these files, so their names and meaning must not change.
"""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from rankwise.devices.file_locks import FileLock, make_folder
from rankwise.devices.gpus import Gpu

# Not TMPDIR, which differs between users and between jobs.
DEFAULT_DIRECTORY = Path("/tmp/rankwise-gpu-leases")

# The endings of the lock files.
_QUEUE = "turn"
_USE = "use"
_PLACE = "place"

MOST_SHARERS = 4  # of one GPU

# The kernel can wait for one lock, but not for whichever of several comes free.
_POLL_SECONDS = 0.02

_this_thread = threading.local()


class Lease:
    """GPUs held until `release()`, the end of a `with` block, or the death of this process."""

    def __init__(self, gpus: list[Gpu], locks: list[FileLock]) -> None:
        self.gpus = gpus
        self._locks = locks

    def release(self) -> None:
        for lock in self._locks:
            lock.close()

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def lease(
    gpus: Sequence[Gpu],
    count: int,
    *,
    exclusive: bool = True,
    directory: str | os.PathLike[str] | None = None,
) -> Lease:
    """Wait for `count` of `gpus`. Leases that are not `exclusive` share GPUs with each other."""
    by_name = {gpu.name: gpu for gpu in gpus}
    if not 1 <= count <= len(by_name):
        raise ValueError(
            f"Cannot lease {count} of {len(by_name)} GPUs. Ask for at least one, and for no more "
            "than there are."
        )
    if any(lock.is_open for lock in getattr(_this_thread, "locks", ())):
        raise RuntimeError(
            "This thread already holds a lease, and could deadlock by waiting for another. "
            "Release it first, or lease all the GPUs at once."
        )
    folder = DEFAULT_DIRECTORY if directory is None else Path(directory)
    try:
        make_folder(folder)
        held = _collect(folder, list(by_name), count, exclusive)
    except PermissionError as error:
        raise PermissionError(
            f"Cannot lease GPUs through {folder}: {error}. Every user must be able to add files "
            "to that folder (chmod 1777) and to read those in it."
        ) from error
    locks = [lock for each in held.values() for lock in each]
    _this_thread.locks = locks
    return Lease([gpu for name, gpu in by_name.items() if name in held], locks)


def _collect(
    folder: Path, names: list[str], count: int, exclusive: bool
) -> dict[str, list[FileLock]]:
    opened: list[FileLock] = []
    leased: dict[str, list[FileLock]] = {}

    def open_lock(name: str, role: str) -> FileLock:
        lock = FileLock(folder / f"{quote(name, safe='')}.{role}")
        opened.append(lock)
        return lock

    try:
        for name in sorted(names):
            open_lock(name, _QUEUE).wait()
        numbers = range(0 if exclusive else MOST_SHARERS)
        candidates = {
            name: (open_lock(name, _USE), [open_lock(name, f"{_PLACE}{n}") for n in numbers])
            for name in names
        }
        leased = _take_enough(candidates, count)
        return leased
    finally:
        for lock in opened:
            if not any(lock in locks for locks in leased.values()):
                lock.close()


def _take_enough(
    candidates: dict[str, tuple[FileLock, list[FileLock]]], count: int
) -> dict[str, list[FileLock]]:
    """Each candidate is a GPU's use lock, and for a shared lease, its place locks."""
    taken: dict[str, list[FileLock]] = {}
    while True:
        for name, (use, places) in candidates.items():
            if name in taken or not use.take(exclusive=not places):
                continue
            place = next((each for each in places if each.take(exclusive=True)), None)
            if place or not places:
                taken[name] = [use, place] if place else [use]
                if len(taken) == count:
                    return taken
        time.sleep(_POLL_SECONDS)
