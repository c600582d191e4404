"""Closes a finished rank's connections, if another rank is counting on that.

torch's processes exit when they finish, and a test may expect the error that this gives the others.
Our ranks stay until the verdict, so that a rank that left too early is blamed, and not its peers.
"""

import _thread
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.05


class HangUp:
    """One rank's part in this. Ranks ask for it by making a file that all of them watch."""

    def __init__(self, signal_file: Path) -> None:
        self._signal_file = signal_file
        # These belong to the pytest process too.
        self._inherited = {os.fstat(each.fileno()).st_ino for each in _network_sockets()}

    def ask_of_others(self) -> None:
        self._signal_file.touch()

    def when_asked(self) -> None:
        """Call it when this rank's test is over."""
        _thread.start_new_thread(self._wait_and_hang_up, ())

    def _wait_and_hang_up(self) -> None:
        while not self._signal_file.exists():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        for each in _network_sockets():
            if os.fstat(each.fileno()).st_ino not in self._inherited:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)


def _network_sockets() -> Iterator[socket.socket]:
    """This process's connections. Those that only listen hold nobody up."""
    for name in os.listdir("/dev/fd"):
        try:
            copy = os.dup(int(name))
        except OSError:
            continue
        blocking = os.get_blocking(copy)
        try:
            found = socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
            continue
        with found:
            os.set_blocking(copy, blocking)  # under a default timeout, wrapping it changes that
            listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if found.family in (socket.AF_INET, socket.AF_INET6) and not listens:
                yield found
