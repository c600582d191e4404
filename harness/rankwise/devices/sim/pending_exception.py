"""Lets C++ call into Python while an exception is pending, which CPython otherwise punishes.

Such a call ends in a SystemError, and under a debugger so does the first line that it runs. The
exception has to be moved out of the way before any Python code starts, which only C can do.
"""

import ctypes
import functools
from collections.abc import Callable

_set_aside: list[list[ctypes.c_void_p]] = []


def setting_aside(value: object) -> Callable[[], object]:
    """A function that sets aside the pending exception, if there is one, and returns `value`."""
    kind = ctypes.c_void_p()
    parts = [kind, ctypes.c_void_p(), ctypes.c_void_p()]  # the type, the value and the traceback

    def keep(*_: object) -> object:
        if kind:
            _set_aside[:] = [[ctypes.c_void_p(part.value) for part in parts]]
        return value

    fetch = ctypes.pythonapi["PyErr_Fetch"]
    fetch.restype = None
    fetch.errcheck = keep  # type: ignore[assignment]
    return functools.partial(fetch, *map(ctypes.byref, parts))


def take() -> BaseException | None:
    """The exception that was last set aside, once."""
    if _set_aside:
        try:
            ctypes.pythonapi.PyErr_Restore(*_set_aside.pop())
        except BaseException as error:
            return error
    return None
