"""Points a rank process's output, and its last words, at the supervisor's pipes."""

import faulthandler
import io
import os
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rankwise.patching import patch

# Asks a rank for its stack when it cannot answer a probe. Its default action is to do nothing.
DUMP_SIGNAL = signal.SIGURG

# Thread ranks share their pipes, so each handover writes whose output follows.
TURN_PREFIX = b"\0\x1brankwise-turn\0"
TURN_RANK = struct.Struct("!I")

_replaced: list[object] = []  # closing these would close the parent's files


def replace_streams() -> None:
    """Give Python unbuffered streams on descriptors 1 and 2, so that a crash loses no output."""
    _replaced.extend((sys.stdout, sys.stderr))
    for name, fd in (("stdout", 1), ("stderr", 2)):
        file = io.FileIO(fd, "w", closefd=False)
        stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)
        patch(sys, name, stream, reason="the inherited stream buffers, or is the parent's capture")


@contextmanager
def stdout_muted() -> Iterator[None]:
    """Drop what is written to descriptor 1, as by C++."""
    original = os.dup(1)
    with open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def dump_stack_on_death(fd: int, all_threads: bool) -> None:
    faulthandler.enable(fd, all_threads=all_threads)
    faulthandler.register(signal.SIGTERM, fd, all_threads=all_threads, chain=True)
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
    pid = os.getpid()
    exit_now = os._exit

    def dump_and_exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(fd, all_threads=False)
        exit_now(status)

    patch(os, "_exit", dump_and_exit, reason="a report of the exit names the line")


def forget_signals() -> None:
    """For a child of the rank: being ended is routine for a worker, and is not the rank's death."""
    faulthandler.unregister(signal.SIGTERM)


class Descriptors:
    """A `RankState`: labels each thread rank's output, and keeps what `capfd` redirects."""

    def __init__(self) -> None:
        self._pipes = {fd: os.dup(fd) for fd in (1, 2)}
        self._inodes = {fd: os.fstat(fd).st_ino for fd in (1, 2)}
        self._redirected: dict[tuple[int, int], int] = {}

    def leave(self, rank: int) -> None:
        for fd, pipe in self._pipes.items():
            if os.fstat(fd).st_ino != self._inodes[fd]:
                self._redirected[rank, fd] = os.dup(fd)
                os.dup2(pipe, fd)

    def enter(self, rank: int) -> None:
        marker = TURN_PREFIX + TURN_RANK.pack(rank)
        for fd, pipe in self._pipes.items():
            os.write(pipe, marker)
            own = self._redirected.pop((rank, fd), None)
            if own is not None:
                os.dup2(own, fd)
                os.close(own)
