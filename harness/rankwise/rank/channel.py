"""Pickled messages over a socket between two of our own processes."""

import mmap
import pickle
import socket
import struct
from collections import deque
from functools import lru_cache
from typing import Any

_LENGTH = struct.Struct("!Q")
_SMALL = 2048
_MOST_AT_ONCE = 1 << 18


def encode(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def room_to_read(size: int) -> mmap.mmap:
    """Memory to read into again and again, whose pages cost nothing until they are used.

    A plain read of this size would map, shrink and unmap its result each time.
    """
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


# A loop of collectives sends the same few messages over and over, and all are immutable.
_decode_small = lru_cache(maxsize=1024)(pickle.loads)


class Channel:
    """One end of a socket that carries whole messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.closed = False  # the other end has gone
        self._buffer = bytearray()
        self._room = room_to_read(_MOST_AT_ONCE)
        self._unread: deque[Any] = deque()

    def send(self, message: object) -> None:
        self.socket.sendall(encode(message))

    def receive(self) -> Any:
        """Wait for the next message. Raises EOFError once the other end has gone."""
        while not self._unread:
            if self.closed:
                raise EOFError
            self._unread.extend(self.read(wait=True))
        return self._unread.popleft()

    def read(self, wait: bool = False) -> list[Any]:
        """The messages that one read completes."""
        try:
            size = self.socket.recv_into(self._room, 0, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            size = 0
        self.closed = not size
        self._buffer += self._room[:size]
        messages = list(self._unread)
        self._unread.clear()
        return messages + self._decode()

    def _decode(self) -> list[Any]:
        """Take the whole messages out of the buffer."""
        buffer = self._buffer
        messages = []
        start = 0
        while start + _LENGTH.size <= len(buffer):
            (length,) = _LENGTH.unpack_from(buffer, start)
            body = start + _LENGTH.size
            if body + length > len(buffer):
                break
            decode = _decode_small if length < _SMALL else pickle.loads
            messages.append(decode(bytes(buffer[body : body + length])))
            start = body + length
        del buffer[:start]
        return messages
