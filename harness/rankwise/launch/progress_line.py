"""A few words on a terminal, which the next ones replace."""

from typing import TextIO


def show_progress(stream: TextIO, text: str) -> None:
    """Write after the cursor, and leave it where it is. Empty text erases the last."""
    if stream.isatty():
        # Saves the cursor, and turns wrapping off, as a wrapped line could not be erased.
        stream.write(f"\x1b7\x1b[?7l\x1b[K {text}\x1b[?7h\x1b8")
        stream.flush()
