"""Makes a rank of a child that somebody else's launcher started, once it makes a default group.

Until then the child does not know its number, and nothing in it is observed. It keeps its own
environment, seeds, output and exit.
"""

import functools
import os
import socket
import sys
import threading
import uuid
from contextlib import suppress

from rankwise.backends import GLOO
from rankwise.devices import gpus
from rankwise.dispatch import groups
from rankwise.dispatch.hooks import Stage
from rankwise.rank import (
    context,
    frames,
    inspection,
    launcher_internals,
    nccl_calls,
    reporting,
    waiting,
)
from rankwise.rank.channel import Channel, encode
from rankwise.rank.child_messages import Joined, Left, Probed, Raised, Terms
from rankwise.rank.context import NoTasks
from rankwise.rank.lost_peers import lost_a_peer
from rankwise.rank.messages import Layout, Placement, Probe
from rankwise.rank.process import RankProcess
from rankwise.support import relying_on
from rankwise.verdict.events import PhaseEnded

_WORLD_KEY = "rankwise/world"


class _ChildRank(RankProcess):
    """This process as a rank of one world. It only answers probes, and outlives its watcher."""

    def __init__(self, channel: Channel, layout: Layout, number: int) -> None:
        super().__init__(channel, Placement(layout, number, None, (), {}), NoTasks(), None)
        self._earlier_threads.clear()  # they are the test's
        self.rank = self.ranks[number]

    def set_up(self) -> None:
        waiting.forget_calls()
        nccl_calls.forget_calls(self.rank.observer)
        context.running = self.rank
        self._start_own_thread(self._listen)

    def tell(self, message: Joined | Probed | Raised | Left) -> None:
        self.write(encode(message))

    def write(self, data: bytes) -> None:
        with suppress(OSError), self._writing:
            self.channel.socket.sendall(data)

    def answer_probe(self, probe: Probe) -> None:
        with self.rank.observer.lock:
            stacks = self._stacks_of_the_test()
            idle = launcher_internals.is_idle(stacks.get(self._main_thread, ()))
            self.tell(Probed(self.status_of(self.rank, stacks), idle))

    def leave(self) -> None:
        context.running = None
        self.tell(Left())
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        sys.settrace(None)
        with suppress(EOFError, OSError):
            while True:
                self.answer_probe(self.channel.receive())
        with self._writing:
            self.channel.socket.close()


_current: _ChildRank | None = None


@functools.cache
def join_worlds(terms: Terms) -> None:
    """Report each later world of this process, and of its forks."""
    groups.add_hook(Stage.BEFORE, functools.partial(_join, terms))


def note_error(error: BaseException) -> None:
    if _current:
        end = PhaseEnded("call", "failed", *frames.describe(error), lost_peer=lost_a_peer(error))
        _current.tell(Raised(end))


def note_return() -> None:
    """Other threads and exit handlers may still make calls, so the connection stays open."""
    if _current:
        _current.tell(Left())


def _join(terms: Terms, proceed: groups.Proceed, request: groups.GroupRequest) -> groups.Made:
    global _current
    if request.members:
        return proceed(request)
    if _current:
        _current.leave()
        _current = None
    # Threads that make default groups may be several ranks in one process.
    if "fake" in str(request.backend) or threading.current_thread() is not threading.main_thread():
        return proceed(request)
    if not _install.cache_info().currsize:
        with relying_on("torch", "--rank-adopt"):
            _install()
        return groups.make(request)  # from the start, so that it passes the new hooks too
    _current = _connect(terms.address, request)
    if _current:
        _current.set_up()
        if terms.strict:
            inspection.locate_calls(_current.rank, strict=True)
    return proceed(request)


def _connect(address: str, request: groups.GroupRequest) -> _ChildRank | None:
    """None for a world that cannot be watched, which then runs as it would have."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    try:
        # The first rank to get here names the world. Nobody waits, as some may not be watched.
        world = request.store.compare_set(_WORLD_KEY, "", uuid.uuid4().hex)
        connection.connect(address)
    except (OSError, RuntimeError):  # the session is over, or the store is the test's own kind
        connection.close()
        return None
    layout = Layout(request.size, GLOO, "cpu", init=False)  # NCCL's calls are known by their group
    child = _ChildRank(Channel(connection), layout, request.rank)
    child.tell(Joined(world.decode(), request.rank, request.size, os.getpid()))
    return child


@functools.cache
def _install() -> None:
    reporting.install()
    waiting.install()
    if gpus.are_virtual():
        from rankwise.rank import virtual_gpus

        virtual_gpus.report_races()
    launcher_internals.follow_task_errors(note_error)
    os.register_at_fork(after_in_child=_disown)


def _disown() -> None:
    global _current
    if _current:
        _current.channel.socket.close()
    _current = context.running = None
