"""The supervisor's handle on a template: the warm process that rank processes are forked from."""

import itertools
import os
import pickle
import select
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from rankwise.launch import forking
from rankwise.launch.fork_server import LENGTH, Ended, Signal, Start, Started, Workload, serve_as
from rankwise.rank.channel import Channel
from rankwise.rank.context import Runner
from rankwise.rank.messages import Placement

_SECONDS_TO_LEAVE = 10
_T = TypeVar("_T", bound="Template")


class Template:
    """Asks the fork server for rank processes, and hears how they end."""

    def __init__(
        self, control: socket.socket, pid: int, process: subprocess.Popen[bytes] | None = None
    ) -> None:
        self.pid = pid
        self.why_not_forked = ""  # why it starts clean interpreters, once it has started one
        self._channel, self._process = Channel(control), process
        self._serials = itertools.count()
        self._pids: dict[int, int] = {}  # of the rank processes that have not ended, by serial
        self._statuses: dict[int, int] = {}
        self._has_started_any = False

    @classmethod
    def fork(cls, runner: Runner, workload: Workload) -> "Template":
        """A copy of this process, which must not have run a test."""
        ours, theirs = socket.socketpair()
        forking.park_openmp()
        pid = forking.fork()
        if pid == 0:
            ours.close()
            serve_as("template", runner, [theirs.detach()], workload=workload)
        theirs.close()
        return cls(ours, pid)

    @classmethod
    def spawn(
        cls: type[_T],
        command: Sequence[str],
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> _T:
        """A clean interpreter, which is to call `serve_as` with the arguments added here."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [*command, "template", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                cwd=cwd,
                env=env,
            )
        return cls(ours, process.pid, process)

    def fileno(self) -> int:
        return self._channel.socket.fileno()

    @property
    def alive(self) -> bool:
        self.collect()
        return not self._channel.closed

    def start(
        self,
        placement: Placement,
        fds: Sequence[int],
        command: Sequence[str],
        preload: object = None,
    ) -> int:
        """Ask for a rank process, and return the serial number that stands for it."""
        serial = next(self._serials)
        self._request(Start(serial, placement, command, preload), fds)
        return serial

    def signal(self, serial: int, number: int) -> None:
        self._request(Signal(serial, number))

    def wake(self) -> None:
        """Continue the template, in case it was stopped. It would start and reap nothing."""
        if not self._channel.closed:
            forking.signal_group(self.pid, signal.SIGCONT)

    def has_ended(self, serial: int) -> bool:
        return serial in self._statuses or self._channel.closed

    def how_it_ended(self, serial: int) -> str:
        if serial not in self._statuses:
            return "ended when the template process died"
        return describe_exit(os.waitstatus_to_exitcode(self._statuses[serial]))

    def end(self, serials: Sequence[int]) -> None:
        """Kill these rank processes and all that they started, and wait until they are gone."""
        for serial in serials:
            self.signal(serial, signal.SIGKILL)
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        # A template that is still warming up has started nothing, and need not be waited for.
        while not all(map(self.has_ended, serials)) and self._has_started_any:
            if not self._wait_for_news(deadline):
                break
        for serial in serials:
            self._statuses.pop(serial, None)

    def collect(self) -> None:
        """Take in what the template has said, without waiting."""
        if self._channel.closed:
            return
        while messages := self._channel.read():
            for message in messages:
                match message:
                    case Started(serial, pid, why_not_forked):
                        self._pids[serial], self.why_not_forked = pid, why_not_forked
                    case Ended(serial, status):
                        del self._pids[serial]
                        self._statuses[serial] = status
            self._has_started_any = True
        if self._channel.closed:
            self._end_ranks_ourselves()

    def close(self) -> None:
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while self.alive and self._has_started_any and self._wait_for_news(deadline):
            pass
        self._end_ranks_ourselves()
        self._channel.closed = True
        self._channel.socket.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self.pid, signal.SIGKILL)  # it may not have made its group yet
            forking.signal_group(self.pid, signal.SIGKILL)
            if self._process:
                self._process.wait()
            else:
                os.waitpid(self.pid, 0)

    def _wait_for_news(self, deadline: float) -> bool:
        self.wake()
        poller = select.poll()
        poller.register(self, select.POLLIN)
        news = poller.poll(max(0, deadline - time.monotonic()) * 1000)
        self.collect()
        return bool(news)

    def _end_ranks_ourselves(self) -> None:
        while self._pids:
            _, pid = self._pids.popitem()
            forking.signal_group(pid, signal.SIGKILL)

    def _request(self, request: object, fds: Sequence[int] = ()) -> None:
        self.wake()
        data = pickle.dumps(request)
        # If the template has gone, its rank processes are reported as ended.
        with suppress(OSError):
            socket.send_fds(self._channel.socket, [LENGTH.pack(len(data))], fds)
            self._channel.socket.sendall(data)


def describe_exit(code: int) -> str:
    """A negative code stands for a signal."""
    if code >= 0:
        return f"exited with code {code} and no result"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    return f"was killed by signal {-code}"
