"""Finds the points among a rank's file operations.

Python's audit events come just before each one, whoever makes it. The moment after a file is
opened has no event, and neither has a file that C++ or Rust writes, so those callers are wrapped.
"""

import builtins
import functools
import importlib
import importlib.util
import io
import logging
import os
import pathlib
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from rankwise.dispatch.internals import untraced
from rankwise.patching import patch
from rankwise.rank import context, frames, torch_internals
from rankwise.rank.frames import Origin
from rankwise.support import relying_on

# The audit events that change a folder, and how many of their first arguments are paths.
_CHANGES = {
    "os.link": 2,
    "os.mkdir": 1,
    "os.remove": 1,
    "os.rename": 2,
    "os.rmdir": 1,
    "os.symlink": 2,
    "os.truncate": 1,
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# No file is the job's own while one of these is on the stack: logs, and the compiler's caches.
_BYSTANDERS = (os.path.dirname(logging.__file__) + os.sep, *torch_internals.COMPILER_FILES)
# The standard library's own names for `open`, which it bound before it could be wrapped.
_ALIASES = {"bz2": "_builtin_open", "tarfile": "bltn_open"}
_WRAPPERS = (__file__, torch_internals.__file__)
_REASON = "a fault may be injected as a file is written"


class _Opening(threading.local):
    """The file that this thread is opening for writing, once it has passed the point before."""

    path: str | None = None


_opening = _Opening()


@functools.cache
def install() -> None:
    tempfile.gettempdir()  # its first call writes a file, to try the folder
    with relying_on("torch", "rankwise.inject"):
        torch_internals.wrap_archive_writer(_write_archive)
    if importlib.util.find_spec("safetensors"):
        with relying_on("safetensors", "rankwise.inject"):
            _wrap_safetensors()
    openers: list[tuple[object, str]] = [(builtins, "open"), (io, "open"), (os, "open")]
    openers += [(sys.modules[name], _ALIASES[name]) for name in _ALIASES.keys() & sys.modules]
    if sys.version_info < (3, 11):
        openers.append((pathlib._NormalAccessor, "open"))
    for owner, name in openers:
        patch(owner, name, _Opener(getattr(owner, name)), reason=_REASON)
    sys.addaudithook(_audit)


@untraced
def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        file, _, flags = arguments
        if flags & _WRITING and not isinstance(file, int):
            _opening.path = _before_open(file)
    elif event in _CHANGES and not isinstance(arguments[0], int) and _is_watched():
        paths = [os.fsdecode(each) for each in arguments[: _CHANGES[event]]]
        _reach("before", event.removeprefix("os."), *paths)


class _Opener:
    """Stands in for a function that opens files. Like a built-in, it can be stored on a class."""

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original = original

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        _opening.path = None
        opened = self._original(*args, **kwargs)
        path, _opening.path = _opening.path, None
        try:
            _after_open(path)
        except OSError:
            if isinstance(opened, int):
                os.close(opened)
            else:
                opened.close()
            raise
        return opened


@untraced
def _write_archive(open_archive: Callable[[], None], target: object) -> None:
    if isinstance(target, str):
        path = _before_open(target)
    else:  # older torch opens a path that is not ASCII with `io.FileIO`, which cannot be wrapped
        path = _opening.path if isinstance(target, io.FileIO) else None
    _opening.path = None
    open_archive()
    _after_open(path)


def _wrap_safetensors() -> None:
    original = importlib.import_module("safetensors").serialize_file
    in_place = _writes_in_place(original)

    @untraced
    def serialize_file(tensors: object, filename: Any, *args: Any, **kwargs: Any) -> Any:
        if in_place and _is_watched():
            open(filename, "wb").close()  # as it is about to, which passes both points
        else:
            _before_open(filename)
        return original(tensors, filename, *args, **kwargs)

    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "safetensors" and hasattr(module, "serialize_file"):
            patch(module, "serialize_file", serialize_file, reason=_REASON)


def _writes_in_place(serialize_file: Callable[..., object]) -> bool:
    """Newer releases of safetensors rename a finished file into place, so it is never empty."""
    with tempfile.NamedTemporaryFile() as file:
        serialize_file({}, file.name)
        return os.fstat(file.fileno()).st_size > 0


def _before_open(file: Any) -> str | None:
    """Pass the point, and return the file's path, if it is one of the job's."""
    if not _is_watched():
        return None
    path = os.fsdecode(file)
    if os.path.exists(path) and not os.path.isfile(path):  # a terminal, a pipe or /dev/null
        return None
    _reach("before", "open", path)
    return path


def _after_open(path: str | None) -> None:
    if path is not None:
        _reach("after", "open", path)


def _reach(when: str, function: str, *paths: str) -> None:
    if context.running:
        quoted = ", ".join(f'"{path}"' for path in paths)
        context.running.injector.reach(f"{when} {function}({quoted})", paths[0])


def _is_watched() -> bool:
    """Whether the rank is in a block, and the file operation at hand is the job's own."""
    block = context.running.injector.block if context.running else None
    if block is None:
        return False
    author = None  # the innermost code that is not Python's own
    for frame in frames.outwards(sys._getframe()):
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib") or any(each in file for each in _BYSTANDERS):
            return False
        kind = frames.origin(file)
        if author is None and kind is not Origin.PYTHON and file not in _WRAPPERS:
            author = kind
        if frame.f_code.co_name == block.site.function and file.endswith(block.site.path):
            break  # the block itself may be in a module that is being imported
    return author not in (Origin.OURS, Origin.ENTRY)
