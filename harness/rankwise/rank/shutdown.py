"""Does for a script what an interpreter does at its exit, which a rank never reaches."""

import atexit
import ctypes
import gc
import io
import os
import threading
import weakref
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from rankwise.patching import patch
from rankwise.rank import frames

_COMPRESSORS = ("gzip", "bz2", "lzma", "compression.zstd")


class LeftAtOnce(BaseException):
    """The script has called `os._exit(0)`."""


def run_exit_steps() -> None:
    """Wait for the script's threads, call its exit handlers, and write out its files."""
    threading._shutdown()  # type: ignore[attr-defined]
    _keep_kernels()
    atexit._run_exitfuncs()
    finish_files()


def exit_finalizers() -> list[weakref.finalize]:  # type: ignore[type-arg]
    """Those that run when this process ends, such as a `TemporaryDirectory`'s."""
    registry = weakref.finalize._registry  # type: ignore[attr-defined]
    return [each for each in list(registry) if each.atexit]


def _keep_kernels() -> None:
    """torch withdraws every Python kernel at exit, but the rank has yet to finish its GPU work."""
    from torch.library import Library

    for finalizer in exit_finalizers():
        watched = finalizer.peek()
        if watched and issubclass(type(watched[0]), Library):
            finalizer.atexit = False


def clear_globals(module: ModuleType) -> None:
    """Let its objects clean up after themselves: the last first, so they still have its imports."""
    names = vars(module)
    for stack in frames.of_threads().values():
        if any(frame.f_globals is names for frame in stack):
            return  # a daemon thread still needs them
    while names:
        names.popitem()


def pass_on_clean_exit(pid: int) -> None:
    exit_now = os._exit

    def leave(status: int) -> NoReturn:
        in_the_rank = os.getpid() == pid and threading.current_thread() is threading.main_thread()
        if status == 0 and in_the_rank:
            raise LeftAtOnce
        exit_now(status)

    patch(os, "_exit", leave, reason="exit code 0 is a script's pass, and no crash")


def leave_forked_child(code: object) -> NoReturn:
    """A child that the script forked has reached the script's end. It must not go on as a rank."""
    finish_files()
    os._exit(code if isinstance(code, int) else int(code is not None))


def finish_files(close: bool = True) -> None:
    """Write out what is held by files that the script has left open, from the outside inwards."""
    # By its type, since `isinstance` would wake any lazy proxy.
    files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
    texts = [file for file in files if isinstance(file, io.TextIOBase)]
    buffers = [file for file in files if type(file) in (io.BufferedWriter, io.BufferedRandom)]
    # Such as gzip's, which write their last bytes only as they close.
    encoders = [file for file in files if type(file).__module__ in _COMPRESSORS]
    steps = [file.flush for file in texts]
    steps += [file.flush for file in buffers]  # one may be around an encoder
    steps += [file.close for file in encoders if close]
    steps += [file.flush for file in buffers]
    for step in steps:
        with suppress(OSError, ValueError):  # it is closed already
            step()
    ctypes.CDLL(None).fflush(None)
