"""Collects accepted snapshots, and rewrites each one that all who reached it agree on."""

import ast
import atexit
import io
import os
import shutil
import tempfile
import tokenize
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from rankwise.rank.snapshots import Snapshot
from rankwise.verdict.text import blocks, fold, minority
from rankwise.verdict.verdicts import Verdict

Place = tuple[str, int, str]  # a snapshot's file, line and expected text
_ADVICE = "  It was not rewritten. Give each text a snapshot of its own."


def ranks_disagree(seen: Iterable[tuple[int, Snapshot]]) -> Verdict | None:
    """The verdict on a test whose ranks gave one snapshot different texts."""
    places: dict[Place, list[tuple[int, str]]] = {}
    for rank, snapshot in seen:
        places.setdefault(snapshot[:3], []).append((rank, snapshot.actual))
    for (file, line, _), texts in places.items():
        groups = fold(texts)
        if len(groups) > 1:
            blamed = minority(groups.values())
            cause = f"the snapshot at {os.path.basename(file)}:{line} has more than one text"
            return Verdict("error", blamed, "call", cause, f"{blocks(groups)}\n\n{_ADVICE}")
    return None


class Book:
    """The snapshots that were met, kept until all of them can be rewritten at once."""

    def __init__(self) -> None:
        self._texts: dict[Place, dict[str, str]] = {}  # each text, and who gave it

    def add(self, snapshot: Snapshot, source: str) -> str:
        """Returns a complaint if someone else has given this snapshot another text."""
        texts = self._texts.setdefault(snapshot[:3], {})
        texts.setdefault(snapshot.actual, source)
        if len(texts) == 1:
            return ""
        shown = "\n".join(f"  {who}:\n    {text!r}" for text, who in texts.items())
        return (
            f"the snapshot at {os.path.basename(snapshot.file)}:{snapshot.line} has more than one "
            f"text\n\n{shown}\n\n{_ADVICE}"
        )

    def write(self) -> tuple[int, list[str]]:
        """Returns how many snapshots were rewritten, and a complaint for each that could not be."""
        by_file: dict[str, list[Snapshot]] = {}
        for place, texts in self._texts.items():
            if len(texts) == 1 and place[2] not in texts:
                by_file.setdefault(place[0], []).append(Snapshot(*place, next(iter(texts))))
        self._texts.clear()
        count, complaints = 0, []
        for file, snapshots in by_file.items():
            count += len(snapshots)
            complaints += _rewrite(Path(file), snapshots)
        return count - len(complaints), complaints


# The pytest sessions that write snapshots, those that `run` meets included. The last one does.
_keepers: list[Callable[[Snapshot], None]] = []


def hand_over_to(keeper: Callable[[Snapshot], None]) -> Callable[[], None]:
    """Pass every snapshot to `keeper`, until the function that this returns is called."""
    _keepers.append(keeper)
    return lambda: _keepers.remove(keeper)


def keep(snapshot: Snapshot, source: str) -> str:
    """Note a snapshot to be rewritten. Returns a complaint if it already has another text."""
    if not _keepers:
        return _book_of_this_process().add(snapshot, source)
    _keepers[-1](snapshot)
    return ""


@cache
def _book_of_this_process() -> Book:
    book = Book()
    atexit.register(lambda: print(*book.write()[1], sep="\n", end=""))
    return book


def _rewrite(path: Path, snapshots: list[Snapshot]) -> list[str]:
    try:
        data = path.read_bytes()
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        source = data.decode(encoding)
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except (OSError, SyntaxError) as error:
        return [f"{path}:{snapshot.line}: {error}" for snapshot in snapshots]
    complaints, edits = [], {}
    for snapshot in snapshots:
        literal = _find_literal(calls, snapshot)
        if literal:
            edits[literal.lineno, literal.col_offset] = literal, snapshot.actual
        else:
            complaints.append(
                f"{path}:{snapshot.line}: the expected text is not a string literal in this call, "
                "so it cannot be rewritten. Write it inline."
            )
    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in UTF-8 bytes
    newline = "\r\n" if lines[0].endswith(b"\r\n") else "\n"
    for _, (literal, text) in sorted(edits.items(), reverse=True):
        first, last = literal.lineno - 1, (literal.end_lineno or 0) - 1
        new = _literal(text).replace("\n", newline).encode(encoding, "backslashreplace")
        before, after = lines[first][: literal.col_offset], lines[last][literal.end_col_offset :]
        lines[first : last + 1] = [before + new.decode(encoding).encode() + after]
    if edits:
        _replace_whole(path.resolve(), b"".join(lines).decode().encode(encoding))
    return complaints


def _find_literal(calls: list[ast.Call], snapshot: Snapshot) -> ast.Constant | None:
    candidates = []
    for call in calls:
        if not call.lineno <= snapshot.line <= (call.end_lineno or 0):
            continue
        starts_there = snapshot.line in (call.lineno, call.func.end_lineno)
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            if isinstance(argument, ast.Constant) and argument.value == snapshot.expected:
                candidates.append(((starts_there, argument.lineno, argument.col_offset), argument))
    if not candidates:
        return None
    # The expected text is the last argument, so it follows any equal literal in the others.
    _, literal = max(candidates, key=lambda candidate: candidate[0])
    return literal


def _literal(text: str) -> str:
    """Source code for the text, in triple quotes."""
    escaped = "".join(map(_escape, text))
    body = escaped.rstrip('"')
    closing_quotes = len(escaped) - len(body)
    body = body.replace('"""', r"\"\"\"") + r"\"" * closing_quotes
    opening = '"""\\\n' if "\n" in text else '"""'
    return opening + body + '"""'


def _escape(character: str) -> str:
    if character == "\n" or (character.isprintable() and character != "\\"):
        return character
    return repr(character)[1:-1]


def _replace_whole(path: Path, data: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    shutil.copymode(path, file.name)
    os.replace(file.name, path)
