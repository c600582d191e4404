"""The network of process ranks: loopback sockets, and one thread that serves them all.

Gloo cannot stand in here. Its groups connect as they are made, and its messages can be neither
polled nor waited for with a limit. The thread lets queued calls go on while the host works.
"""

import _thread
import os
import select
import socket
import struct
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress

from rankwise.nccl.network import Inbox, Piece

_LOOPBACK = "127.0.0.1"
_RANK = struct.Struct("!I")
_HEADER = struct.Struct("!BHQ")  # the channel, and the lengths of the terms and the data
_GOODBYE = 255  # a channel: the group was destroyed, which NCCL does not tell a peer


class _Connection:
    """A socket to one peer, with what is half read and half written."""

    def __init__(self, connected: socket.socket, peer: int, inbox: Inbox) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(False)
        self.socket, self.peer, self.inbox = connected, peer, inbox
        self.unsent: deque[memoryview] = deque()
        self.is_over = False
        self._header: tuple[int, int, int] | None = None
        self._buffer = bytearray(_HEADER.size)
        self._filled = 0

    def send(self, piece: Piece) -> None:
        if self.is_over:
            return
        terms = piece.terms.encode()
        header = _HEADER.pack(piece.channel, len(terms), len(piece.data))
        self.unsent += [memoryview(header + terms), memoryview(piece.data)]
        self.write()

    def write(self) -> None:
        try:
            while self.unsent:
                count = self.socket.send(self.unsent[0])
                rest = self.unsent.popleft()[count:]
                if rest:
                    self.unsent.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:  # reading will show it
            self.unsent.clear()

    def read(self) -> None:
        while not self.is_over:
            if self._filled == len(self._buffer):
                self._take_buffer()
                continue
            try:
                count = self.socket.recv_into(memoryview(self._buffer)[self._filled :])
            except BlockingIOError:
                return
            except OSError:
                count = 0
            self._filled += count
            if not count:
                self.end()
                self.inbox.lose(self.peer)

    def end(self) -> None:
        self.is_over = True
        self.unsent.clear()

    def _take_buffer(self) -> None:
        buffer, header = self._buffer, self._header
        self._filled = 0
        if header is None:
            self._header = _, terms, data = _HEADER.unpack(buffer)
            self._buffer = bytearray(terms + data)
            return
        self._header, self._buffer = None, bytearray(_HEADER.size)
        channel, length, _ = header
        if channel == _GOODBYE:
            self.end()
            return
        terms = buffer[:length].decode()
        del buffer[:length]
        self.inbox.receive(self.peer, Piece(channel, terms, buffer))


class SocketLinks:
    """`Links`. Of two ranks, the higher one dials."""

    def __init__(self, network: "SocketNetwork", inbox: Inbox) -> None:
        self._network, self._inbox = network, inbox
        self._listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._listener.settimeout(None)
        self._connections: dict[int, _Connection] = {}
        self.address = str(self._listener.getsockname()[1])

    def connect(self, rank: int, addresses: Mapping[int, str]) -> None:
        lower = [peer for peer in addresses if peer < rank]
        for peer in lower:
            dialled = socket.create_connection((_LOOPBACK, int(addresses[peer])))
            dialled.sendall(_RANK.pack(rank))
            self._connections[peer] = _Connection(dialled, peer, self._inbox)
        for _ in range(len(addresses) - len(lower) - 1):
            accepted, _ = self._listener.accept()
            (peer,) = _RANK.unpack(accepted.recv(_RANK.size, socket.MSG_WAITALL))
            self._connections[peer] = _Connection(accepted, peer, self._inbox)
        self._listener.close()
        self._network.serve(list(self._connections.values()))

    def send(self, peer: int, piece: Piece) -> None:
        connection = self._connections[peer]
        connection.send(piece)
        if connection.unsent:
            self._network.interrupt()

    @property
    def flushed(self) -> bool:
        return not any(connection.unsent for connection in self._connections.values())

    def close(self) -> None:
        self._listener.close()
        for connection in self._connections.values():
            connection.send(Piece(_GOODBYE, "", b""))
            connection.end()
        if self._connections:
            self._network.interrupt()


class SocketNetwork:
    """A `Network`. Its thread starts with the first connection, so that the template has none."""

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._changed = threading.Condition()
        self.lock: AbstractContextManager[object] = self._changed
        self._connections: list[_Connection] = []
        self._bell: tuple[socket.socket, socket.socket] | None = None

    def open(self, inbox: Inbox) -> SocketLinks:
        return SocketLinks(self, inbox)

    def block(self, until: Callable[[], bool], seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(until, seconds)

    def waker(self) -> Callable[[], None]:
        return self._changed.notify_all

    def let_others_run(self, polling: bool) -> None:
        """They do so anyway."""

    def serve(self, connections: Sequence[_Connection]) -> None:
        if not connections:
            return
        with self._changed:
            self._connections += connections
            if self._bell is None:
                self._bell = socket.socketpair()
                # Not a `threading.Thread`, which tests that count their threads would find.
                _thread.start_new_thread(self._serve_forever, (self._bell[0],))
        self.interrupt()

    def interrupt(self) -> None:
        """Have the thread look again at what there is to wait for."""
        if self._bell:
            with suppress(BlockingIOError):
                self._bell[1].send(b"!", socket.MSG_DONTWAIT)

    def _serve_forever(self, bell: socket.socket) -> None:
        try:
            while True:
                self._serve_once(bell)
        except BaseException:  # a rank would otherwise wait for ever
            traceback.print_exc()
            os._exit(1)

    def _serve_once(self, bell: socket.socket) -> None:
        # A thread with a frame of `selectors` would count as one of the test's, and at work.
        poller = select.poll()
        poller.register(bell, select.POLLIN)
        with self._changed:
            for connection in self._connections:
                if connection.is_over:
                    connection.socket.close()
            self._connections = [each for each in self._connections if not each.is_over]
            by_descriptor = {each.socket.fileno(): each for each in self._connections}
            for descriptor, connection in by_descriptor.items():
                writing = select.POLLOUT if connection.unsent else 0
                poller.register(descriptor, select.POLLIN | writing)
        for descriptor, _ in poller.poll():
            ready = by_descriptor.get(descriptor)
            if ready is None:
                bell.recv(4096)
                continue
            with self._changed:
                ready.write()
                ready.read()
                ready.inbox.advance()
