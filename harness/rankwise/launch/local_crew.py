"""A crew on this machine."""

import os
import selectors
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

from rankwise.devices.gpus import confining_to
from rankwise.devices.leases import Lease
from rankwise.launch.connection import NOT_STARTED, PIPES, Connection
from rankwise.launch.crew import News
from rankwise.launch.gpu_share import with_share_of_gpus
from rankwise.launch.template import Template
from rankwise.rank.channel import Channel, encode
from rankwise.rank.messages import Command, Job, Layout, Placement
from rankwise.rank.stdio import DUMP_SIGNAL

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SOCKET_BYTES = 1 << 18  # for all that a rank sends while its supervisor rests


class LocalCrew:
    """A `Crew` of rank processes that one template has started."""

    def __init__(self, template: Template, layout: Layout, lease: Lease | None = None) -> None:
        self.layout, self.lease = layout, lease
        self._template = template
        self._connections: list[Connection] = []
        self._selector = selectors.PollSelector()
        self._selector.register(template.fileno(), selectors.EVENT_READ)

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str | None] | None = None,
        preload: object = None,
        seed: int = 0,
    ) -> None:
        """Start every rank. The store's socket is bound before they are, so no port can clash."""
        leased = self.lease.gpus if self.lease else []
        gpus = tuple(range(len(leased) or self.layout.virtual_gpus))
        loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
        environment = {**(environment or {}), **loopback, **confining_to(leased)}
        layout = self.layout
        if layout.backend.shares_process and layout.init:
            self.add_process(Placement(layout, None, None, gpus, environment), command, preload)
            return
        with socket.create_server(("127.0.0.1", 0), backlog=layout.size + 16) as listener:
            store = listener.getsockname()
            for rank in [None] if layout.backend.shares_process else range(layout.size):
                placement = Placement(layout, rank, store, gpus, environment, seed=seed)
                if self.lease:
                    placement = with_share_of_gpus(placement, gpus)
                self.add_process(placement, command, preload, None if rank else listener)

    def add_process(
        self,
        placement: Placement,
        command: Sequence[str],
        preload: object = None,
        listener: socket.socket | None = None,
    ) -> None:
        with ExitStack() as their_ends:
            ours, theirs = socket.socketpair()
            their_ends.enter_context(theirs)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            connection = Connection(
                placement.ranks, Channel(ours), self.layout.backend.shares_process
            )
            self._connections.append(connection)
            self._selector.register(ours, selectors.EVENT_READ, (connection, "messages"))
            writers = {}
            for source in PIPES:
                reader, writer = os.pipe()
                connection.pipes[source], writers[source] = reader, writer
                their_ends.callback(os.close, writer)
                os.set_blocking(reader, False)
                self._selector.register(reader, selectors.EVENT_READ, (connection, source))
            fds = [writers["stdout"], writers["stderr"], theirs.fileno(), writers["stacks"]]
            if listener:
                fds.append(listener.fileno())
            connection.serial = self._template.start(placement, fds, command, preload)
        with suppress(ConnectionError):  # reported as an exit
            connection.channel.send(placement)

    @property
    def intact(self) -> bool:
        return self._template.alive and not any(map(self._has_ended, self._connections))

    def begin(self, job: Job) -> None:
        data = encode(job)
        for connection in self._connections:
            with suppress(ConnectionError):  # reported as an exit
                connection.channel.socket.sendall(data)

    def tell(self, command: Command, rank: int | None = None) -> None:
        data = encode(command)
        for connection in self._connections:
            if rank is None or rank in connection.ranks:
                with suppress(ConnectionError, BlockingIOError):
                    connection.channel.socket.send(data, socket.MSG_DONTWAIT)

    def poll(self, seconds: float) -> News:
        news: News = []
        running = [connection for connection in self._connections if not connection.exited]
        ready = self._selector.select(0 if any(map(self._has_ended, running)) else seconds)
        if seconds and not ready:
            self._template.wake()
        for key, _ in ready:
            if key.data is None:
                still_open = self._template.alive
            else:
                connection, source = key.data
                still_open = connection.read(source, news)
            if not still_open:
                self._selector.unregister(key.fd)
        for connection in running:
            if self._has_ended(connection):
                connection.report_exit(self._template.how_it_ended(connection.serial), news)
            else:
                connection.report_dump(news)
        return news

    def descriptors(self) -> list[int]:
        """What `poll` waits on, for a caller that waits on more."""
        return [key.fd for key in self._selector.get_map().values()]

    def force_statuses(self, ranks: Iterable[int]) -> None:
        wanted = set(ranks)
        for connection in self._connections:
            if not connection.exited and wanted.intersection(connection.ranks):
                connection.expect_dump()
                self._template.signal(connection.serial, DUMP_SIGNAL)

    def end(self) -> None:
        connections, self._connections = self._connections, []
        try:
            self._template.end([each.serial for each in connections if each.serial != NOT_STARTED])
        finally:
            self._selector.close()
            for connection in connections:
                connection.close()
            if self.lease:
                self.lease.release()

    def _has_ended(self, connection: Connection) -> bool:
        return self._template.has_ended(connection.serial)
