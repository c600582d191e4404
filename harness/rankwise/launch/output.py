"""What ranks print: kept for a report, or passed on at once with each line's rank."""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from rankwise.verdict.text import MOST_VARIANTS, fold, name_ranks

_KEPT = 1 << 16  # bytes from the start of a stream, and as many from its end
_MOST_CHARACTERS = 4 * _KEPT + 1000  # of one stream in a report, over all ranks: two full texts
_MOST_TEXTS = 256  # so that each has about a kilobyte
_GAP = re.compile(r"\n\[\.\.\. ([\d,]+) bytes left out \.\.\.\]\n")


class Output(Protocol):
    """Takes what ranks write to "stdout" and "stderr"."""

    def write(self, rank: int, stream: str, data: bytes) -> None: ...

    def take(self, blamed: Collection[int] = ()) -> list[tuple[str, str, str]]:
        """Hand over what has been held back since the last call, as (stream, ranks, text).

        Where not every rank's text fits, that of the blamed ranks is kept.
        """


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
        gap = _gap(missing) if missing else ""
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

    def take(self, blamed: Collection[int] = ()) -> list[tuple[str, str, str]]:
        sections = []
        for stream, by_rank in self._streams.items():
            texts = {rank: str(ends) for rank, ends in by_rank.items()}
            sections += [(stream, ranks, text) for ranks, text in by_ranks(texts, blamed)]
            by_rank.clear()
        return sections


def by_ranks(texts: Mapping[int, str], blamed: Collection[int] = ()) -> list[tuple[str, str]]:
    """Each distinct text under its ranks' name, cut so that together they fit in a report.

    Many become one, in which each line is labelled.
    """
    groups = list(fold(texts.items()).items())
    if len(groups) <= MOST_VARIANTS:
        shares = _shares([len(text) for text, _ in groups])
        return [
            (name_ranks(ranks), _cut(text, share))
            for (text, ranks), share in zip(groups, shares, strict=True)
        ]
    at_fault = set(blamed)
    by_interest = sorted(groups, key=lambda group: at_fault.isdisjoint(group[1]))
    shown = sorted(by_interest[:_MOST_TEXTS], key=lambda group: group[1][0])
    sizes = [len(_labelled(text, ranks)) for text, ranks in shown]
    parts = [
        _labelled(_cut(text, len(text) * share // max(size, 1)), ranks)
        for (text, ranks), size, share in zip(shown, sizes, _shares(sizes), strict=True)
    ]
    hidden = [rank for _, ranks in by_interest[_MOST_TEXTS:] for rank in ranks]
    if hidden:
        parts.append(_labelled("not shown. -s shows every rank's output.", hidden))
    return [(name_ranks(texts), "".join(parts))]


def _shares(sizes: Sequence[int]) -> list[int]:
    """Divide a report's room evenly. What a short text does not need goes to the others."""
    shares, room = [0] * len(sizes), _MOST_CHARACTERS
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], room // (len(sizes) - done))
        room -= shares[index]
    return shares


def _cut(text: str, size: int) -> str:
    """Keep the start and the end. The count includes what an earlier cut left out."""
    if len(text) <= size:
        return text
    start, end = size // 2, len(text) - size // 2
    middle = text[start:end]
    missing = len(_GAP.sub("", middle).encode(errors="replace"))
    missing += sum(int(count.replace(",", "")) for count in _GAP.findall(middle))
    return text[:start] + _gap(missing) + text[end:]


def _gap(missing: int) -> str:
    return f"\n[... {missing:,} bytes left out ...]\n"


def _labelled(text: str, ranks: list[int]) -> str:
    label = name_ranks(ranks)
    return "".join(f"[{label}] {line}\n" for line in text.splitlines())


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

    def take(self, blamed: Collection[int] = ()) -> list[tuple[str, str, str]]:
        for rank, stream in list(self._unfinished):
            self.write(rank, stream, b"\n")
        return []
