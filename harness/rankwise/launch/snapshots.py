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


def ranks_disagree(seen: Iterable[tuple[int, Snapshot]]) -> Verdict | None:
    """The verdict on a test whose ranks gave one snapshot different texts."""
    places: dict[tuple[str, int, str], list[tuple[int, str]]] = {}
    for rank, snapshot in seen:
        places.setdefault(snapshot[:3], []).append((rank, snapshot.actual))
    for (file, line, _), texts in places.items():
        groups = fold(texts)
        if len(groups) > 1:
            blamed = minority(groups.values())
            cause = f"the snapshot at {os.path.basename(file)}:{line} has more than one text"
            advice = "  It was not rewritten. Give each text a snapshot of its own."
            return Verdict("error", blamed, "call", cause, f"{blocks(groups)}\n\n{advice}")
    return None


class Book:
    def __init__(self) -> None:
        self._texts: dict[tuple[str, int, str], dict[str, str]] = {}  # each text, and who gave it

    def add(self, snapshot: Snapshot, source: str) -> str:
        """Returns a complaint if someone else has given this snapshot another text."""
        texts = self._texts.setdefault(snapshot[:3], {})
        texts.setdefault(snapshot.actual, source)
        if len(texts) == 1:
            return ""
        shown = "\n".join(f"  {who}:\n    {text!r}" for text, who in texts.items())
        return (
            f"the snapshot at {os.path.basename(snapshot.file)}:{snapshot.line} has more than one "
            f"text\n\n{shown}\n\n  It was not rewritten. Give each text a snapshot of its own."
        )

    def write(self) -> tuple[int, list[str]]:
        """Returns how many snapshots were rewritten, and a complaint for each that could not be."""
        by_file: dict[str, list[Snapshot]] = {}
        for place, texts in self._texts.items():
            if len(texts) == 1 and place[2] not in texts:
                by_file.setdefault(place[0], []).append(Snapshot(*place, next(iter(texts))))
        self._texts.clear()
        complaints = [c for file, each in by_file.items() for c in _rewrite(Path(file), each)]
        return sum(map(len, by_file.values())) - len(complaints), complaints


# Set by the pytest plugin, whose session then writes the snapshots that `run` meets too.
keeper: Callable[[Snapshot], None] | None = None


def keep(snapshot: Snapshot, source: str) -> str:
    if keeper is None:
        return _book_of_this_process().add(snapshot, source)
    keeper(snapshot)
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
        if literal := _find_literal(calls, snapshot):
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
    around = [call for call in calls if call.lineno <= snapshot.line <= (call.end_lineno or 0)]
    literals = [
        (call.lineno == snapshot.line or call.func.end_lineno == snapshot.line, argument)
        for call in around
        for argument in (*call.args, *(keyword.value for keyword in call.keywords))
        if isinstance(argument, ast.Constant) and argument.value == snapshot.expected
    ]
    # The expected text is the last argument, so it follows any equal literal in the others.
    ranked = sorted(literals, key=lambda pair: (pair[0], pair[1].lineno, pair[1].col_offset))
    return ranked[-1][1] if ranked else None


def _literal(text: str) -> str:
    escaped = "".join(
        c if c == "\n" or (c.isprintable() and c != "\\") else repr(c)[1:-1] for c in text
    )
    body, quotes = escaped.rstrip('"'), len(escaped) - len(escaped.rstrip('"'))
    body = body.replace('"""', r"\"\"\"") + r"\"" * quotes
    return '"""' + "\\\n" * ("\n" in text) + body + '"""'


def _replace_whole(path: Path, data: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    shutil.copymode(path, file.name)
    os.replace(file.name, path)
