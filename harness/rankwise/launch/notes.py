"""Notes on exceptions, on every version of Python."""


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 lacks the method. There pytest's `exceptiongroup` shows the attribute."""
    notes = [*getattr(error, "__notes__", ()), note]
    error.__notes__ = notes  # type: ignore[attr-defined, unused-ignore]
