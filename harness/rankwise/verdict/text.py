"""The pieces that reports are laid out from."""

import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

Said = TypeVar("Said", bound=Hashable)
Cells = TypeVar("Cells", bound=tuple[str, ...])

# However many ranks there are, a report shows this many variants of a thing, and counts the rest.
MOST_VARIANTS = 8


def spans(ranks: Iterable[int]) -> str:
    """`[0, 1, 3]` as `0-1,3`, with the middle of a long list left out."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts if len(parts) <= 12 else [*parts[:8], "...", *parts[-2:]])


def count(number: int, noun: str) -> str:
    """`1 rank` or `2 ranks`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2` or `ranks 0-1,3`."""
    distinct = set(ranks)
    return f"{'ranks' if len(distinct) > 1 else 'rank'} {spans(distinct)}"


def fold(sayings: Iterable[tuple[int, Said]]) -> dict[Said, list[int]]:
    """Group the ranks that say the same thing, in the order of each group's lowest rank."""
    groups: dict[Said, list[int]] = {}
    for rank, said in sorted(sayings, key=lambda pair: pair[0]):
        groups.setdefault(said, []).append(rank)
    return groups


def minority(sides: Iterable[list[int]]) -> tuple[int, ...]:
    """The ranks of every side but the largest, or on a tie for that, of all sides."""
    *smaller, largest = sorted(sides, key=len)
    if len(smaller[-1]) == len(largest):
        smaller.append(largest)
    return tuple(sorted({rank for side in smaller for rank in side}))


def labelled_rows(groups: Mapping[Cells, list[int]]) -> list[tuple[str, ...]]:
    """A row for each group of ranks, and one last row for those that do not fit."""
    entries = list(groups.items())
    shown, hidden = entries[:MOST_VARIANTS], entries[MOST_VARIANTS:]
    rows: list[tuple[str, ...]] = [(name_ranks(ranks), *cells) for cells, ranks in shown]
    if hidden:
        rest = [rank for _, ranks in hidden for rank in ranks]
        rows.append((name_ranks(rest), f"({len(hidden)} more, not shown)"))
    return rows


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the cells in columns. A row's last cell may run on."""
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row[:-1]):
            widths[column] = max(widths.get(column, 0), len(cell))
    return [
        "  " + "   ".join(cell.ljust(widths.get(i, 0)) for i, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def blocks(groups: dict[str, list[int]], title: str = "{}:", most: int = MOST_VARIANTS) -> str:
    """A titled, indented block of text for each group of ranks."""
    entries = list(groups.items())
    parts = [
        f"  {title.format(name_ranks(ranks))}\n{textwrap.indent(text, '    ')}"
        for text, ranks in entries[:most]
    ]
    rest = [rank for _, ranks in entries[most:] for rank in ranks]
    if rest:
        parts.append(f"  {name_ranks(rest)}: not shown")
    return "\n".join(parts)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def first_line(text: str, width: int = 160) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= width else line[: width - 3] + "..."
