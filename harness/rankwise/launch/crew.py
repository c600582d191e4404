"""A set of live ranks, and the lines to them."""

import os
import selectors
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from rankwise.devices.leases import Lease
from rankwise.launch.template import Template
from rankwise.rank.channel import Channel, encode
from rankwise.rank.frames import stack_in_dump
from rankwise.rank.messages import (
    Aside,
    Command,
    Job,
    Layout,
    Message,
    Placement,
    Printed,
    Turn,
)
from rankwise.rank.stdio import DUMP_SIGNAL, TURN_PREFIX, TURN_RANK
from rankwise.verdict.events import Exited, Status

News = list[tuple[int, Message]]

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_MOST_DUMP = 1 << 18


class Crew(Protocol):
    layout: Layout

    @property
    def intact(self) -> bool:
        """Whether every rank is still there."""

    def begin(self, job: Job) -> None: ...

    def tell(self, command: Command, rank: int | None = None) -> None:
        """Send to one rank, or to all. It never blocks: a rank that does not listen misses out."""

    def poll(self, seconds: float) -> News:
        """Wait at most this long for news. A rank's `Exited` comes after all else from it."""

    def force_statuses(self, ranks: Iterable[int]) -> None:
        """Get a stack out of ranks that cannot answer a probe; it arrives as a `Status`."""

    def end(self) -> None:
        """Kill the ranks and all they started. It may be called again."""


class _Host:
    def __init__(self, ranks: range, channel: Channel, takes_turns: bool) -> None:
        self.ranks, self.channel, self.takes_turns = ranks, channel, takes_turns
        self.pipes: dict[str, int] = {}
        self.serial = -1
        self.speakers = dict.fromkeys(("messages", "stdout", "stderr"), ranks[0])
        self.dump = b""
        self.dump_wanted = False
        self.exited = False

    def read(self, source: str, news: News) -> bool:
        """Add what one read brings. Returns False once the source has closed."""
        if source == "messages":
            rank = self.speakers[source]
            for message in self.channel.read():
                if type(message) is Turn:
                    rank = message.rank
                else:
                    news.append(message if type(message) is Aside else (rank, message))
            self.speakers[source] = rank
            return not self.channel.closed
        try:
            # More than a pipe holds, so no marker is ever cut in two.
            data = os.read(self.pipes[source], 1 << 20)
        except BlockingIOError:
            return True
        if source == "stacks":
            self.dump = (self.dump + data)[-_MOST_DUMP:]
            return bool(data)
        first, *marked = data.split(TURN_PREFIX) if self.takes_turns else [data]
        pieces = [(self.speakers[source], first)]
        pieces += [(TURN_RANK.unpack_from(p)[0], p[TURN_RANK.size :]) for p in marked]
        self.speakers[source] = pieces[-1][0]
        news += [(rank, Printed(source, text)) for rank, text in pieces if text]
        return bool(data)

    def take_stack(self) -> Status:
        stack, self.dump = stack_in_dump(self.dump.decode(errors="replace")), b""
        return Status((), True, stack)


class LocalCrew:
    """Hosts on this machine, forked from one template."""

    def __init__(self, template: Template, layout: Layout, lease: Lease | None = None) -> None:
        self.layout, self.lease = layout, lease
        self._template = template
        self._hosts: list[_Host] = []
        self._selector = selectors.PollSelector()
        self._selector.register(template.fileno(), selectors.EVENT_READ)

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str | None] | None = None,
        preload: object = None,
    ) -> None:
        """Start every rank. The store's socket is bound before they are, so no port can clash."""
        gpus = tuple(gpu.index for gpu in self.lease.gpus) if self.lease else ()
        loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
        environment = {**(environment or {}), **loopback}
        if self.layout.backend.shares_process:
            self.add_process(
                Placement(self.layout, None, None, gpus, environment), command, preload
            )
            return
        with socket.create_server(("127.0.0.1", 0), backlog=self.layout.size + 16) as listener:
            for rank in range(self.layout.size):
                placement = Placement(self.layout, rank, listener.getsockname(), gpus, environment)
                self.add_process(placement, command, preload, None if rank else listener)

    def add_process(
        self,
        placement: Placement,
        command: Sequence[str],
        preload: object = None,
        listener: socket.socket | None = None,
    ) -> None:
        rank = placement.rank
        ranks = range(self.layout.size) if rank is None else range(rank, rank + 1)
        with ExitStack() as theirs:
            ours, their_socket = socket.socketpair()
            theirs.enter_context(their_socket)
            host = _Host(ranks, Channel(ours), takes_turns=rank is None)
            self._hosts.append(host)
            ends = {}
            for name in ("stdout", "stderr", "stacks"):
                host.pipes[name], ends[name] = os.pipe()
                theirs.callback(os.close, ends[name])
                os.set_blocking(host.pipes[name], False)
                self._selector.register(host.pipes[name], selectors.EVENT_READ, (host, name))
            self._selector.register(ours, selectors.EVENT_READ, (host, "messages"))
            fds = [ends["stdout"], ends["stderr"], their_socket.fileno(), ends["stacks"]]
            fds += [listener.fileno()] if listener else []
            host.serial = self._template.start(fds, command, preload)
        with suppress(ConnectionError):
            host.channel.send(placement)

    @property
    def intact(self) -> bool:
        template = self._template
        return template.alive and not any(template.has_ended(host.serial) for host in self._hosts)

    def begin(self, job: Job) -> None:
        data = encode(job)
        for host in self._hosts:
            with suppress(ConnectionError):  # reported as an exit
                host.channel.socket.sendall(data)

    def tell(self, command: Command, rank: int | None = None) -> None:
        data = encode(command)
        for host in self._hosts:
            if rank is None or rank in host.ranks:
                with suppress(ConnectionError, BlockingIOError):
                    host.channel.socket.send(data, socket.MSG_DONTWAIT)

    def poll(self, seconds: float) -> News:
        news: News = []
        unreported = any(self._has_just_ended(host) for host in self._hosts)
        for key, _ in self._selector.select(0 if unreported else seconds):
            still_open = key.data[0].read(key.data[1], news) if key.data else self._template.alive
            if not still_open:
                self._selector.unregister(key.fd)
        for host in self._hosts:
            if self._has_just_ended(host):
                self._report_exit(host, news)
            elif host.dump_wanted and host.dump and not self._more_dump(host):
                host.dump_wanted, running = False, host.speakers["messages"]
                starved = Status((), True, (), starved=True)
                news += [(r, host.take_stack() if r == running else starved) for r in host.ranks]
        return news

    def descriptors(self) -> list[int]:
        """What `poll` waits on, for a caller that waits on more."""
        return [key.fd for key in self._selector.get_map().values()]

    def force_statuses(self, ranks: Iterable[int]) -> None:
        wanted = set(ranks)
        for host in self._hosts:
            if wanted.intersection(host.ranks) and not host.exited:
                host.dump_wanted, host.dump = True, b""
                self._template.signal(host.serial, DUMP_SIGNAL)

    def end(self) -> None:
        hosts, self._hosts = self._hosts, []
        try:
            self._template.end([host.serial for host in hosts if host.serial >= 0])
        finally:
            self._selector.close()
            for host in hosts:
                host.channel.socket.close()
                for fd in host.pipes.values():
                    os.close(fd)
            if self.lease:
                self.lease.release()

    def _has_just_ended(self, host: _Host) -> bool:
        return not host.exited and self._template.has_ended(host.serial)

    def _more_dump(self, host: _Host) -> bool:
        """faulthandler writes a word at a time: give it a moment to go on."""
        with selectors.PollSelector() as selector:
            selector.register(host.pipes["stacks"], selectors.EVENT_READ)
            return bool(selector.select(0.05))

    def _report_exit(self, host: _Host, news: News) -> None:
        for _ in range(4):  # a socket holds more than one read
            host.read("messages", news)
        for name in host.pipes:
            host.read(name, news)
        host.exited = True
        how, stack = self._template.how_it_ended(host.serial), host.take_stack().stack
        news.append((host.speakers["messages"], Exited(how, stack, everyone=host.takes_turns)))
