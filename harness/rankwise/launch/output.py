"""What ranks print: kept for a report, or passed on at once with each line's rank."""

import sys
from typing import Protocol

from rankwise.verdict.text import MOST_VARIANTS, fold, name_ranks

_KEPT = 1 << 16  # bytes from the start of a stream, and as many from its end


class Output(Protocol):
    """Takes what ranks write to "stdout" and "stderr"."""

    def write(self, rank: int, stream: str, data: bytes) -> None: ...

    def take(self) -> list[tuple[str, str, str]]:
        """Hand over what has been held back since the last call, as (stream, ranks, text)."""


class _Ends:
    """The start and the end of a stream of any length."""

    def __init__(self) -> None:
        self._head, self._tail, self._total = b"", b"", 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = _KEPT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_KEPT:]

    def __str__(self) -> str:
        missing = self._total - len(self._head) - len(self._tail)
        gap = f"\n[... {missing:,} bytes left out ...]\n" if missing else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")


def shorten(text: str) -> str:
    """Keep as much of a text as of a stream."""
    ends = _Ends()
    ends.add(text.encode(errors="backslashreplace"))
    return str(ends)


class Captured:
    """An `Output` that keeps each rank's text for a report."""

    def __init__(self) -> None:
        self._streams: dict[str, dict[int, _Ends]] = {"stdout": {}, "stderr": {}}

    def write(self, rank: int, stream: str, data: bytes) -> None:
        self._streams[stream].setdefault(rank, _Ends()).add(data)

    def take(self) -> list[tuple[str, str, str]]:
        sections = []
        for stream, by_rank in self._streams.items():
            texts = {rank: str(ends) for rank, ends in by_rank.items()}
            sections += [(stream, ranks, text) for ranks, text in by_ranks(texts)]
            by_rank.clear()
        return sections


def by_ranks(texts: dict[int, str]) -> list[tuple[str, str]]:
    """Each distinct text under its ranks' name. Many become one, a line for each, labelled."""
    groups = fold(texts.items())
    if len(groups) <= MOST_VARIANTS:
        return [(name_ranks(ranks), text) for text, ranks in groups.items()]
    lines = []
    for text, ranks in groups.items():
        lines += [f"[{name_ranks(ranks)}] {line}\n" for line in text.splitlines()]
    return [(name_ranks(texts), "".join(lines))]


def from_rank(rank: int, line: str) -> str:
    return f"[rank {rank}] {line}"


class Live:
    """An `Output` that passes each whole line on at once."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, str], bytes] = {}

    def write(self, rank: int, stream: str, data: bytes) -> None:
        *lines, rest = (self._unfinished.pop((rank, stream), b"") + data).split(b"\n")
        if len(rest) > _KEPT:
            lines.append(rest)
        elif rest:
            self._unfinished[rank, stream] = rest
        if lines:
            text = "".join(from_rank(rank, line.decode(errors="replace")) + "\n" for line in lines)
            file = getattr(sys, stream)
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()

    def take(self) -> list[tuple[str, str, str]]:
        for rank, stream in list(self._unfinished):
            self.write(rank, stream, b"\n")
        return []
