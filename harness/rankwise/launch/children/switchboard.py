"""Takes the connections of children, and sorts them into worlds."""

import os
import selectors
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass

from rankwise.launch.children.world import World
from rankwise.rank.channel import Channel, encode
from rankwise.rank.child_messages import Joined
from rankwise.rank.messages import Probe

_LONGEST_FOLDER = 70  # a socket's whole path must fit in about 100 bytes
_MOST_READS = 64  # more than a socket holds, in case its rank never stops


@dataclass
class _Line:
    """One child's connection, for one world."""

    channel: Channel
    world: World | None = None
    rank: int = 0


class Switchboard:
    """It listens in a folder that only this user can enter. One thread at a time may use it."""

    def __init__(self) -> None:
        self.worlds: dict[World, str] = {}  # each with the name that its ranks agreed on
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) < _LONGEST_FOLDER else "/tmp"
        self.address = os.path.join(tempfile.mkdtemp(prefix="rankwise-", dir=parent), "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._lines: list[_Line] = []

    def descriptors(self) -> list[int]:
        return list(self._selector.get_map())  # type: ignore[arg-type]

    def take_news(self) -> None:
        """Take in all that has been sent so far, without waiting."""
        for _ in range(_MOST_READS + len(self._lines)):
            ready = self._selector.select(0)
            if not ready:
                return
            for key, _ in ready:
                if key.data is None:
                    self._accept()
                else:
                    self._read(key.data)

    def probe(self, world: World) -> None:
        for line in self._lines:
            if line.world is world:
                with suppress(OSError):
                    line.channel.socket.send(encode(Probe()), socket.MSG_DONTWAIT)

    def close(self) -> None:
        for line in self._lines:
            with suppress(OSError):  # a fork may hold it open too
                line.channel.socket.shutdown(socket.SHUT_RDWR)
            line.channel.socket.close()
        self._listener.close()
        with suppress(OSError):
            os.unlink(self.address)
            os.rmdir(os.path.dirname(self.address))

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.settimeout(None)
        line = _Line(Channel(connection))
        self._lines.append(line)
        self._selector.register(connection, selectors.EVENT_READ, line)

    def _read(self, line: _Line) -> None:
        for message in line.channel.read():
            if line.world:
                line.world.hear(line.rank, message)
            else:
                line.world, line.rank = self._world_for(message), message.rank
        if line.channel.closed:
            self._selector.unregister(line.channel.socket)
            self._lines.remove(line)
            line.channel.socket.close()
            if line.world:
                line.world.lose(line.rank)

    def _world_for(self, joined: Joined) -> World:
        """A store may serve one world after another, so a rank joins the first that lacks it."""
        namesakes = (world for world, name in self.worlds.items() if name == joined.world)
        fitting = (w for w in namesakes if w.size == joined.size and joined.rank not in w.members)
        world = next(fitting, None) or World(joined.size)
        self.worlds[world] = joined.world
        world.join(joined.rank, joined.pid)
        return world
