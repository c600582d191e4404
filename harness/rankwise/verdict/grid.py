"""The table of outcomes by rank count."""

from collections.abc import Mapping


def grid(rows: Mapping[str, Mapping[int, str]]) -> list[str]:
    """Lines for tests by sizes, from each test's letter at each size. `F` is a failure."""
    sizes = sorted({size for letters in rows.values() for size in letters})
    left = max(22, *map(len, rows))
    width = max(len(str(size)) for size in sizes)

    def line(label: str, cells: list[str]) -> str:
        return label.ljust(left + 2) + "".join(cell.rjust(width + 2) for cell in cells)

    lines = [line("ranks", [str(size) for size in sizes])]
    for label, letters in rows.items():
        failing = [size for size, letter in letters.items() if letter == "F"]
        remark = f"    smallest failing: {min(failing)}" if failing else ""
        cells = [letters.get(size, "") for size in sizes]
        lines.append(line(label, cells) + remark)
    return lines
