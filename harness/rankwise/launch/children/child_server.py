"""The template of warm children: a new interpreter that has imported what they would, and no more.

It is no fork of the pytest process, whose other modules and conftest files a child never had.
"""

import atexit
import ctypes
import gc
import io
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from multiprocessing import forkserver
from typing import Any, NamedTuple, NoReturn

from rankwise.launch.children import internals
from rankwise.launch.children.head_start import HeadStart
from rankwise.launch.children.imports import Imports, Inputs
from rankwise.launch.fork_server import ForkServer, become_template
from rankwise.rank.context import NoTasks
from rankwise.rank.shutdown import exit_finalizers

OWN_FDS = 6  # of a `StartChild`


class Load(NamedTuple):
    """The first request, or the second after `HEAD_START`."""

    preparation: dict[str, Any]  # as `multiprocessing` sends it to a new interpreter
    modules: tuple[str, ...]
    environment: dict[str, str]


# Has no answer. It is sent before anybody knows what the children will import.
HEAD_START = Load({}, ("torch",), {})


class Loaded(NamedTuple):
    """The answer to `Load`."""

    inputs: Inputs
    usable: bool
    why_not_forked: str = ""  # if it is worth telling the user


class StartChild(NamedTuple):
    """Asks for a child.

    It comes with stdin, stdout, stderr, the pipe that takes the child's pid and then its exit code,
    the pipe with its process, the resource tracker's, and those that the process refers to.
    """

    environment: dict[str, str]


class _ChildServer(ForkServer):
    """What a child leaves running stays until the template ends, as it would outlive the child."""

    def __init__(self, control: socket.socket) -> None:
        super().__init__(control, NoTasks(), None)
        self._imports = Imports()
        self._first_environment = dict(os.environ)
        self._sentinels: dict[int, int] = {}  # by pid
        self._files: list[io.IOBase] = []
        self._finalizers = exit_finalizers()

    def end_everything(self) -> None:
        super().end_everything()
        for finalizer in self._finalizers:
            with suppress(Exception):
                finalizer()

    def _warm_up(self) -> None:
        with self._imports.noting_inputs():
            request, _ = self._receive()  # unpickling it installs any virtual GPUs
            usable = self._import(request)
            if usable:
                super()._warm_up()
        if request == HEAD_START:
            request, _ = self._receive()
            usable = usable and self._import_after_head_start(request)
        if threading.active_count() > 1:
            self._why_not_forked = "importing them starts a thread"
        if self._imports.has_exit_handler:
            self._why_not_forked = "importing them registers an exit handler"
        self._handlers_of_forks = {each: signal.getsignal(each) for each in self._handlers_of_forks}
        # What they clean up is shared by all children, so the first to end must not.
        self._finalizers = exit_finalizers()
        for finalizer in self._finalizers:
            finalizer.atexit = False
        why_not = self._why_not_forked
        self._control.send(Loaded(self._imports.inputs, usable and not why_not, why_not))

    def _import(self, request: Load) -> bool:
        """Return whether children gain by being forked from here."""
        gc.disable()  # it would only slow the imports down
        try:
            with self._imports.noting_effects():
                internals.import_as_a_child_does(request.preparation, request.modules)
        except BaseException:  # the child meets it too, and reports it in the usual way
            return False
        self._files += _open_files()
        _flush(self._files)
        gc.freeze()
        gc.enable()
        return "torch" in sys.modules

    def _import_after_head_start(self, request: Load) -> bool:
        head_start = HeadStart(self._imports.inputs, self._first_environment)
        if not head_start.move_to(request.environment, request.preparation["sys_path"]):
            return False
        with self._imports.noting_inputs(), head_start.watching():
            usable = self._import(request)
        self._check_forking()
        return usable and head_start.went_unnoticed

    def _obey(self) -> None:
        request, fds = self._receive()
        pid = self._fork()
        if pid == 0:
            self._become_child(request, fds)
        sentinel = self._sentinels[pid] = fds.pop(3)
        for fd in fds:
            os.close(fd)
        with suppress(BrokenPipeError):
            forkserver.write_signed(sentinel, pid)

    def _reap(self) -> None:
        for pid in list(self._sentinels):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                sentinel = self._sentinels.pop(pid)
                with suppress(BrokenPipeError):
                    forkserver.write_signed(sentinel, os.waitstatus_to_exitcode(status))
                os.close(sentinel)

    def _become_child(self, request: StartChild, fds: list[int]) -> NoReturn:
        code = 1
        try:
            *streams, sentinel, data, tracker = fds[:OWN_FDS]
            for fd in (sentinel, *self._sentinels.values()):
                os.close(fd)
            for target, fd in enumerate(streams):
                os.dup2(fd, target)
                os.close(fd)
            if os.isatty(1) and isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(line_buffering=True)
            tempfile.tempdir = None  # it was chosen by the template's TMPDIR
            self._imports.take_on(request.environment)
            self._let_go()
            code = internals.run_child(data, os.dup(data), tracker, fds[OWN_FDS:])
        except BaseException:
            traceback.print_exc()
        finally:
            self._exit(code)

    def _exit(self, code: int) -> NoReturn:
        """End as an interpreter does, less the freeing of torch, which takes half a second."""
        try:
            atexit._run_exitfuncs()
            _flush([*self._files, *_open_files()])
            ctypes.CDLL(None).fflush(None)
        finally:
            os._exit(code)


def _open_files() -> list[io.IOBase]:
    """Those that hold back what is written, among the objects that are not frozen."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    return [each for each in gc.get_objects() if type(each) in kinds]


def _flush(files: list[io.IOBase]) -> None:
    for file in files:
        with suppress(OSError, ValueError):
            file.flush()


def main() -> None:
    _, control = sys.argv[1:]
    become_template(int(control), _ChildServer)
