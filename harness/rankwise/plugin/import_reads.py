"""Finds the lines that read a rank's variables as a module is imported.

Ranks are forked after that, so every rank has what those lines found in the pytest process.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

import pytest

from rankwise.patching import Patch, patch

if TYPE_CHECKING:
    from rankwise.verdict.events import SourceLine

_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
# Set wherever those are, and of no interest: a line that reads it is copying the whole environment.
_BYSTANDER = "ROLE_NAME"
_WATCHED = frozenset({*_OF_A_RANK, _BYSTANDER, "MASTER_ADDR"})
_RENDEZVOUS = "torch.distributed.rendezvous"
_MOST_NAMED = 5


class ImportReads:
    """Watches `os.environ` from before the first conftest until the tests have been collected."""

    def __init__(self) -> None:
        self.on_rendezvous: Callable[[], None] | None = None  # when torch looks for MASTER_ADDR
        self._names: defaultdict[SourceLine, set[str]] = defaultdict(set)
        self._users_own: set[SourceLine] = set()
        look_up = type(os.environ).__getitem__

        def note_and_look_up(environment: "os._Environ[str]", name: str) -> str:
            if isinstance(name, str) and name in _WATCHED:
                self._note(name, sys._getframe(1))
            return look_up(environment, name)

        reason = "ranks that are forked later keep what a module reads as it is imported"
        self._patch: Patch | None = patch(
            type(os.environ), "__getitem__", note_and_look_up, reason=reason
        )

    def stop(self) -> None:
        if self._patch:
            self._patch.undo()
            self._patch = None

    @property
    def in_users_code(self) -> "SourceLine | None":
        """The first such line that is no library's."""
        return next((line for line in self._lines() if line in self._users_own), None)

    def notices(self) -> list[str]:
        lines = sorted(self._lines(), key=lambda line: line not in self._users_own)
        named = [f"{line.place} ({', '.join(self._read_at(line))})" for line in lines[:_MOST_NAMED]]
        if len(lines) > _MOST_NAMED:
            named.append(f"{len(lines) - _MOST_NAMED} more lines")
        notice = (
            f"every rank has the same value for what was read on import at {', '.join(named)}, as "
            'ranks are forked after that. With start="spawn" or --rank-start=spawn, each process '
            "rank reads its own."
        )
        return [notice] if lines else []

    def _lines(self) -> "list[SourceLine]":
        copies = {line for line, names in self._names.items() if _BYSTANDER in names}
        return [line for line in self._names if line not in copies and self._read_at(line)]

    def _read_at(self, line: "SourceLine") -> list[str]:
        return [name for name in _OF_A_RANK if name in self._names[line]]

    def _note(self, name: str, caller: FrameType) -> None:
        from rankwise.rank import frames

        stack = list(frames.outwards(caller))
        origins = [(frame, frames.origin(frame.f_code.co_filename)) for frame in stack]
        reader, origin = next(
            (each for each in origins if each[1] is not frames.Origin.PYTHON), origins[0]
        )
        if name == "MASTER_ADDR":
            if self.on_rendezvous and reader.f_globals.get("__name__") == _RENDEZVOUS:
                self.on_rendezvous()
            return
        if origin not in (frames.Origin.USER, frames.Origin.LIBRARY) or not _is_importing(stack):
            return
        line = frames.line_at(frames.place_of(reader))
        self._names[line].add(name)
        if origin is frames.Origin.USER:
            self._users_own.add(line)


KEY = pytest.StashKey[ImportReads]()


def watch(config: pytest.Config) -> ImportReads:
    """Start watching, unless this session does so already."""
    if KEY not in config.stash:
        config.stash[KEY] = ImportReads()
        config.add_cleanup(config.stash[KEY].stop)
    return config.stash[KEY]


def _is_importing(stack: list[FrameType]) -> bool:
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        for frame in stack
    )
