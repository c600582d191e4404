"""Writes a test's calls as a Chrome trace, as they come, so that none is held in memory."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from rankwise.rank.messages import Span


class Trace:
    """One attempt's trace. If it cannot be written, `on_error` is told, and the test goes on."""

    def __init__(self, path: Path, size: int, on_error: Callable[[OSError], None]) -> None:
        self._on_error = on_error
        self._file: TextIO | None = None
        self._start = time.time_ns()
        # Both by rank and thread.
        self._open: dict[tuple[int, int], Span] = {}  # waits that have not ended
        self._latest: dict[tuple[int, int], Span] = {}  # calls that a wait may yet follow
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("w", encoding="utf-8")
        except OSError as error:
            on_error(error)
        self._append('{"traceEvents": [\n')
        self._append(_event("process_name", "M", 0, args={"name": path.stem}))
        for rank in range(size):
            self._write("thread_name", "M", rank, args={"name": f"rank {rank}"})
            self._write("thread_sort_index", "M", rank, args={"sort_index": rank})

    def add(self, rank: int, span: Span) -> None:
        """A call's slice runs to the end of the wait that follows it, if one does."""
        key = rank, span.thread
        if span.name == "wait" and key in self._latest:
            self._open[key] = self._latest.pop(key)
        elif span.name == "wait":
            self._open.setdefault(key, span)
        elif span.name:
            self._flush(key)
            self._latest[key] = span
        elif key in self._open:
            self._slice(rank, self._open.pop(key), span.nanoseconds)

    def close(self) -> None:
        """A wait that never ended lasts until now."""
        if self._file is None:
            return
        for key in list(self._latest):
            self._flush(key)
        for (rank, _), begun in self._open.items():
            self._slice(rank, begun, time.time_ns(), unfinished=True)
        self._append("\n]}\n", last=True)

    def _flush(self, key: tuple[int, int]) -> None:
        unwaited = self._latest.pop(key, None)
        if unwaited:
            self._slice(key[0], unwaited, unwaited.nanoseconds + 1000)

    def _slice(self, rank: int, begun: Span, end: int, **notes: object) -> None:
        start, length = (begun.nanoseconds - self._start) / 1e3, (end - begun.nanoseconds) / 1e3
        if begun.module:
            notes["module"] = begun.module
        self._write(begun.name, "X", rank, ts=start, dur=length, args={"at": begun.place, **notes})

    def _write(self, name: str, kind: str, rank: int, **more: object) -> None:
        self._append(",\n" + _event(name, kind, rank, **more))

    def _append(self, text: str, last: bool = False) -> None:
        file = self._file
        if file is None:
            return
        try:
            file.write(text)
            if last:
                self._file = None
                file.close()
        except OSError as error:
            self._file = None
            with suppress(OSError):  # closing tries to write the same text again
                file.close()
            self._on_error(error)


def _event(name: str, kind: str, rank: int, **more: object) -> str:
    return json.dumps({"name": name, "ph": kind, "pid": 0, "tid": rank, **more})
