"""The process of rank 0's connections to every launched process, itself included."""

import itertools
import select
import signal
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rankwise.launch.attached import network, orders
from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.attached.orders import Ask, Order, Relayed, Reply, Signalled
from rankwise.launch.attached.relay import Agent, Relay
from rankwise.launch.attached.signals import StopSignals
from rankwise.launch.crew import News
from rankwise.rank.channel import Channel, encode
from rankwise.verdict.events import Exited

_TICK = 0.05
_SECONDS_TO_ANSWER = 150.0  # more than a GPU driver gets
_SECONDS_TO_LEAVE = 20.0  # less than torchrun allows between its signal and SIGKILL


class _Connection:
    """To one launched process. Sending never blocks, as the other end may be sending too."""

    def __init__(self, connection: socket.socket) -> None:
        self.channel = Channel(connection)
        self.fd = connection.fileno()
        self.unsent = bytearray()

    def flush(self) -> None:
        with suppress(OSError):  # it is full, or the next read finds that it is broken
            while self.unsent:
                sent = self.channel.socket.send(self.unsent, socket.MSG_DONTWAIT)
                del self.unsent[:sent]

    def read(self) -> list[Any]:
        try:
            return self.channel.read()
        except OSError:
            self.channel.closed = True
            return []


class Hub:
    """Sends orders to the launched processes, and sorts what they send back.

    A signal to any of them surfaces here, as a KeyboardInterrupt.
    """

    def __init__(
        self, process: LaunchedProcess, agent: Agent, connections: Mapping[int, socket.socket]
    ) -> None:
        self.process, self.relay = process, Relay(process, agent)
        self.processes = {0: process}
        self.inboxes: dict[int, News] = {}  # of each living crew
        self.loss = ""  # which process has gone, if one has
        self._connections = {
            rank: _Connection(connection) for rank, connection in connections.items()
        }
        self._outward = max(map(network.outward_address, connections.values()), default="")
        self._numbers = itertools.count()
        self._replies: dict[int, dict[int, Reply]] = {}
        self._interruption: str | None = None
        self._busy = self._stopping = False
        self._signals = StopSignals(self._hear)

    def greet(self, greeting: object) -> dict[LaunchedProcess, Any]:
        """Each agent's reply, in rank order."""
        replies = dict(self.ask(orders.Greet(self._outward, greeting)).values())
        self.processes = {process.rank: process for process in replies}
        return replies

    def send(self, order: Order | Ask, ranks: Iterable[int] | None = None) -> None:
        wanted = {0, *self._connections} if ranks is None else set(ranks)
        data = encode(order)
        with self._undisturbed():
            for rank in wanted.intersection(self._connections):
                self._connections[rank].unsent += data
                self._connections[rank].flush()
            if 0 not in wanted:
                return
            if isinstance(order, Ask):
                self._replies[order.number][0] = self.relay.answer(order)
            else:
                self.relay.obey(order)

    def ask(self, order: Order, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """The answers, by rank. It raises unless every process gives one."""
        replies = self._collect(order, ranks, _SECONDS_TO_ANSWER, interruptible=True)
        self.check()
        errors = [reply.error for reply in replies.values() if reply.error]
        if errors:
            raise RuntimeError("\n".join(errors))
        return {rank: replies[rank].answer for rank in sorted(replies)}

    def insist(self, order: Order) -> None:
        """For tidying up: wait until the processes that are left have obeyed, come what may."""
        self._collect(order, None, _SECONDS_TO_LEAVE, interruptible=False)

    def listen(self, seconds: float) -> None:
        self._exchange(min(seconds, _TICK))
        self._interrupt_if_due()

    def check(self) -> None:
        """Raise if no further test should start."""
        self.listen(0)
        if self.loss:
            self._stopping = True
            raise KeyboardInterrupt(self.loss)

    def dismiss(self, code: int) -> None:
        """Let the other processes finish their sessions, short of exiting."""
        self._stopping = True
        self.insist(orders.Dismiss(code))
        self.relay.close()

    def leave(self, code: int, note: str) -> None:
        self._stopping = True
        self._signals.release(others_will_fail=bool(code and self._connections))
        self.send(orders.Exit(code, note))
        # Closing on unread data resets a connection, and could lose that last message.
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while self._connections and time.monotonic() < deadline:
            self._exchange(_TICK)
        for rank in list(self._connections):
            self._lose(rank, "did not exit")

    def _collect(
        self, order: Order, ranks: Iterable[int] | None, seconds: float, interruptible: bool
    ) -> dict[int, Reply]:
        wanted = {0, *self._connections} if ranks is None else set(ranks)
        ask = Ask(next(self._numbers), order)
        replies = self._replies[ask.number] = {}
        try:
            self.send(ask, wanted)
            deadline = time.monotonic() + seconds
            while True:
                silent = wanted.intersection(self._connections) - replies.keys()
                if not silent:
                    break
                if time.monotonic() > deadline:
                    for rank in silent:
                        self._lose(rank, f"gave no answer in {seconds:g} s")
                self._exchange(_TICK)
                if interruptible:
                    self._interrupt_if_due()
        finally:
            del self._replies[ask.number]
        return replies

    def _exchange(self, seconds: float) -> None:
        with self._undisturbed():
            events = {
                each.fd: select.POLLIN | (select.POLLOUT if each.unsent else 0)
                for each in self._connections.values()
            }
            relayed, ready = self.relay.wait(seconds, events)
            for message in relayed:
                self._take(0, message)
            for rank, connection in list(self._connections.items()):
                if connection.fd not in ready:
                    continue
                connection.flush()
                for message in connection.read():
                    self._take(rank, message)
                if connection.channel.closed:
                    self._lose(rank, "died, or its machine cannot be reached")

    def _take(self, rank: int, message: Relayed | Reply | Signalled) -> None:
        match message:
            case Relayed(crew, news):
                self.inboxes.get(crew, []).extend(news)
            case Reply(number):
                self._replies.get(number, {})[rank] = message
            case Signalled(name) if self._interruption is None:
                self._interruption = f"the process of {self._name(rank)} got {name}"

    def _lose(self, rank: int, how: str) -> None:
        self._connections.pop(rank).channel.socket.close()
        self.loss = self.loss or f"the process that torchrun launched for {self._name(rank)} {how}"
        for inbox in self.inboxes.values():
            inbox.append((rank, Exited(f"was lost: the process launched for it {how}", ())))

    def _name(self, rank: int) -> str:
        return str(self.processes.get(rank, f"rank {rank}"))

    def _hear(self, number: signal.Signals) -> None:
        self._interruption = "" if number == signal.SIGINT else f"rank 0 got {number.name}"
        if not self._busy:
            self.listen(0)

    def _interrupt_if_due(self) -> None:
        # torchrun answers a death by terminating the rest. The test that it hit is reported first.
        if self._interruption is None or self._stopping or (self.loss and self.inboxes):
            return
        reason, self._interruption = self.loss or self._interruption, None
        self._stopping = bool(reason)  # a test may catch a plain Ctrl-C, and the session go on
        raise KeyboardInterrupt(reason)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """An exception from a signal handler would leave half a message on a connection."""
        self._busy = True
        try:
            yield
        finally:
            self._busy = False
