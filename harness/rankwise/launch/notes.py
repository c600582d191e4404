"""Notes on exceptions, on every version of Python."""


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 lacks the method. There pytest's `exceptiongroup` shows the attribute."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]
