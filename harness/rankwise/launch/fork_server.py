"""What the template runs: forks rank processes on request, reaps them, and ends all they leave.

It has a session of its own, so it outlives whatever kills the supervisor, and then cleans up.
"""

import os
import pickle
import select
import signal
import socket
import struct
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from rankwise.launch import forking
from rankwise.rank import environment
from rankwise.rank.channel import Channel
from rankwise.rank.context import Runner
from rankwise.rank.messages import Placement

LENGTH = struct.Struct("!I")
MOST_FDS = 253  # that one message can carry
_FORKS_FOR_HUGE_PAGES = 24  # moving to them costs about what so many forks then save
_HELD_IN_A_FORK = {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM}


class Workload(NamedTuple):
    """What is expected of a template, which decides how much it does before its first fork."""

    needs_dynamo: bool = True
    forks: int = 0


UNKNOWN_WORKLOAD = Workload()


class Start(NamedTuple):
    """Asks for a rank process. It comes with stdout, stderr, and `become_rank_process`'s `fds`."""

    serial: int
    placement: Placement
    command: Sequence[str]  # a clean interpreter, for when forking is unsafe or unwanted
    preload: object = None


class Signal(NamedTuple):
    """Asks for a signal to be sent to a rank process."""

    serial: int
    number: int


class Started(NamedTuple):
    """The answer to `Start`."""

    serial: int
    pid: int
    why_not_forked: str  # why it could not be forked; empty if it could


class Ended(NamedTuple):
    """A rank process has ended, and so has all that it started."""

    serial: int
    status: int


def serve_as(
    role: str,
    runner: Runner,
    fds: Sequence[int],
    preload: Callable[[object], bool] | None = None,
    workload: Workload = UNKNOWN_WORKLOAD,
) -> NoReturn:
    """Become a "rank" process, or a "template" whose `preload` says if it imported anything."""
    if role == "rank":
        from rankwise.rank.startup import become_rank_process

        become_rank_process(runner, fds)
    become_template(fds[0], lambda control: ForkServer(control, runner, preload, workload))


def become_template(control: int, make_server: Callable[[socket.socket], "ForkServer"]) -> NoReturn:
    if os.getsid(0) != os.getpid():
        os.setsid()
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    forking.split_off_keeper()
    server = make_server(socket.socket(fileno=control))
    try:
        server.serve()
    except (EOFError, ConnectionError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        server.end_everything()
        os._exit(0)


class ForkServer:
    """Obeys the supervisor until that, or the keeper between them, has gone."""

    def __init__(
        self,
        control: socket.socket,
        runner: Runner,
        preload: Callable[[object], bool] | None,
        workload: Workload = UNKNOWN_WORKLOAD,
    ) -> None:
        self._control, self._runner, self._preload = Channel(control), runner, preload
        self._workload = workload
        # Huge pages come at once if enough forks are expected, or else once enough are made.
        is_large = workload.forks >= _FORKS_FOR_HUGE_PAGES
        self._forks_to_huge_pages = 0 if is_large else _FORKS_FOR_HUGE_PAGES
        self._parent = os.getppid()
        self._serials: dict[int, int] = {}  # by pid
        self._why_not_forked = ""
        self._wakeup = socket.socketpair()
        self._handlers_of_forks: dict[int, Any] = {signal.SIGCHLD: None, signal.SIGTERM: None}

    def serve(self) -> None:
        os.set_inheritable(self._control.socket.fileno(), False)
        forking.adopt_orphans()
        self._warm_up()
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, _leave)
        # A process that the supervisor forked may hold its end open, so the parent is watched too.
        while os.getppid() == self._parent:
            ready, _, _ = select.select([self._control.socket, self._wakeup[0]], [], [], 0.5)
            if self._wakeup[0] in ready:
                self._wakeup[0].recv(4096)
                self._reap()
            if self._control.socket in ready:
                self._obey()

    def end_everything(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in self._serials:
            _kill_rank_process(pid)
        forking.end_children()

    def _warm_up(self) -> None:
        self._why_not_forked = forking.why_not_forked()
        if not self._why_not_forked:
            from rankwise.rank.warming import warm_up

            warm_up(self._runner, self._workload.needs_dynamo)
            self._check_forking()

    def _check_forking(self) -> None:
        forking.park_openmp()
        self._why_not_forked = forking.why_not_forked()

    def _receive(self) -> tuple[Any, list[int]]:
        header, fds, _, _ = socket.recv_fds(self._control.socket, LENGTH.size, MOST_FDS)
        if not header:
            raise EOFError
        data = self._control.socket.recv(LENGTH.unpack(header)[0], socket.MSG_WAITALL)
        return pickle.loads(data), fds

    def _obey(self) -> None:
        request, fds = self._receive()
        if isinstance(request, Start):
            self._start(request, fds)
        else:
            self._signal(request)

    def _signal(self, request: Signal) -> None:
        pid = next((pid for pid, each in self._serials.items() if each == request.serial), None)
        if pid is None:
            return
        if request.number == signal.SIGKILL:
            _kill_rank_process(pid)
        else:
            os.kill(pid, request.number)

    def _start(self, request: Start, fds: list[int]) -> None:
        if self._forks(request):
            self._warm_up_for(request)
        template = os.getpid()
        pid = self._fork()
        if pid == 0:
            try:
                self._become_rank_process(request, fds, template)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        for fd in fds:
            os.close(fd)
        self._serials[pid] = request.serial
        self._control.send(Started(request.serial, pid, self._why_not_forked))

    def _fork(self) -> int:
        """The fork holds its signals until `_let_go`. Our handlers would swallow them."""
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD_IN_A_FORK)
        pid = forking.fork()
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        return pid

    def _let_go(self) -> None:
        """In a fork, stop being the server."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers_of_forks.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for own in (self._control.socket, *self._wakeup):
            own.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _forks(self, request: Start) -> bool:
        return not (self._why_not_forked or request.placement.layout.spawned)

    def _warm_up_for(self, request: Start) -> None:
        from rankwise.rank.warming import warm_up_for

        loaded = warm_up_for(request.placement.layout)
        preloaded = self._preload(request.preload) if self._preload else False
        if loaded or preloaded:
            self._check_forking()
        if self._forks_to_huge_pages == 0:
            forking.use_huge_pages()
        self._forks_to_huge_pages -= 1

    def _become_rank_process(self, request: Start, fds: list[int], template: int) -> None:
        os.setpgid(0, 0)
        forking.die_with(template)
        forking.adopt_orphans()  # so that they reach the template only when this process ends
        self._let_go()
        for target, fd in zip((1, 2), fds, strict=False):
            os.dup2(fd, target)
            os.close(fd)
        if self._forks(request):
            serve_as("rank", self._runner, fds[2:])
        for fd in fds[2:]:
            os.set_inheritable(fd, True)
        placement = request.placement
        arguments = [*request.command, "rank", *map(str, fds[2:])]
        if placement.rank is not None:  # each thread rank gets its environment as it starts
            environment.take_on(placement, placement.rank)
        os.execv(arguments[0], arguments)

    def _reap(self) -> None:
        ended = []
        for pid in list(self._serials):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                forking.signal_group(pid, signal.SIGKILL)
                ended.append(Ended(self._serials.pop(pid), status))
        if ended:
            forking.end_children(spare=self._serials)
        for message in ended:
            self._control.send(message)


def _leave(*_: object) -> NoReturn:
    raise SystemExit


def _kill_rank_process(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # it may not have made its group yet
    forking.signal_group(pid, signal.SIGKILL)
