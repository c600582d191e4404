"""Writes a test's calls as a Chrome trace, as they come, so that none is held in memory."""

import json
import time
from pathlib import Path

from rankwise.rank.messages import Span


class Trace:
    def __init__(self, path: Path, size: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("w", encoding="utf-8")
        self._start = time.time_ns()
        self._open: dict[tuple[int, int], Span] = {}
        self._latest: dict[tuple[int, int], Span] = {}
        self._file.write('{"traceEvents": [\n')
        self._write("process_name", "M", 0, args={"name": path.stem}, first=True)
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
        elif begun := self._open.pop(key, None):
            self._slice(rank, begun, span.nanoseconds)

    def close(self) -> None:
        """A wait that never ended lasts until now."""
        if self._file.closed:
            return
        for key in list(self._latest):
            self._flush(key)
        for (rank, _), begun in self._open.items():
            self._slice(rank, begun, time.time_ns(), unfinished=True)
        self._file.write("\n]}\n")
        self._file.close()

    def _flush(self, key: tuple[int, int]) -> None:
        if unwaited := self._latest.pop(key, None):
            self._slice(key[0], unwaited, unwaited.nanoseconds + 1000)

    def _slice(self, rank: int, begun: Span, end: int, **notes: object) -> None:
        start, length = (begun.nanoseconds - self._start) / 1e3, (end - begun.nanoseconds) / 1e3
        self._write(begun.name, "X", rank, ts=start, dur=length, args={"at": begun.place, **notes})

    def _write(self, name: str, kind: str, rank: int, first: bool = False, **more: object) -> None:
        event = {"name": name, "ph": kind, "pid": 0, "tid": rank, **more}
        self._file.write(("" if first else ",\n") + json.dumps(event))
