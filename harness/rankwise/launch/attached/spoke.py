"""The life of a launched process other than that of rank 0."""

import select
import socket
from collections import deque
from contextlib import suppress

from rankwise.launch.attached import network
from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.attached.orders import Ask, Dismiss, Exit, Order, Reply, Signalled
from rankwise.launch.attached.relay import Agent, Relay
from rankwise.launch.attached.signals import StopSignals
from rankwise.rank.channel import Channel

_TICK = 0.05  # a signal, or a stack that was forced out, is passed on within this time


class Spoke:
    """Feeds a relay with the orders that arrive from rank 0, and sends back its news."""

    def __init__(
        self, process: LaunchedProcess, agent: Agent, connection: socket.socket, lost: Exit
    ) -> None:
        """`lost` is how to exit if rank 0 goes without a word."""
        self._relay = Relay(process, agent, network.outward_address(connection))
        self._channel, self._lost = Channel(connection), lost
        self._inbox: deque[Ask | Order] = deque()
        self._dismissal: int | None = None
        self._heard: list[str] = []
        self._signals = StopSignals(lambda number: self._heard.append(number.name))

    def serve(self) -> int:
        """Relay until there are no more tests. Returns the exit code so far."""
        try:
            while True:
                message = self._next()
                match message:
                    case Ask(number, Dismiss(code)):
                        self._dismissal = number
                        return code
                    case Exit(code):
                        self._inbox.appendleft(message)
                        return code
                    case Ask():
                        self._send(self._relay.answer(message))
                    case _:
                        self._relay.obey(message)
        finally:
            self._relay.close()

    def leave(self) -> Exit:
        """Wait until rank 0 has written its reports."""
        last: object = self._lost
        if self._dismissal is not None:
            self._send(Reply(self._dismissal, None))
            last = self._next()
        elif self._inbox and isinstance(self._inbox[0], Exit):
            last = self._inbox[0]
        farewell = last if isinstance(last, Exit) else self._lost
        self._signals.release(others_will_fail=bool(farewell.code))
        self._channel.socket.close()
        return farewell

    def _next(self) -> Ask | Order:
        fd = self._channel.socket.fileno()
        while not self._inbox:
            if self._channel.closed:
                return self._lost
            relayed, ready = self._relay.wait(_TICK, {fd: select.POLLIN})
            for message in relayed:
                self._send(message)
            while self._heard:
                self._send(Signalled(self._heard.pop()))
            if fd in ready:
                try:
                    self._inbox.extend(self._channel.read())
                except OSError:
                    self._channel.closed = True
        return self._inbox.popleft()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # the next read finds that rank 0 has gone
            self._channel.send(message)
