"""The network of thread ranks. One runs at a time, and delivers its own pieces."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from rankwise.fake.scheduler import Scheduler
from rankwise.fake.sleep import poll_failed
from rankwise.nccl.network import Inbox, Piece


class ThreadLinks:
    """`Links`."""

    flushed = True

    def __init__(self, network: "ThreadNetwork", address: str) -> None:
        self.address = address
        self._network = network
        self._rank = 0
        self._addresses: Mapping[int, str] = {}

    def connect(self, rank: int, addresses: Mapping[int, str]) -> None:
        self._rank, self._addresses = rank, addresses

    def send(self, peer: int, piece: Piece) -> None:
        inbox = self._network.inboxes.get(self._addresses[peer])
        if inbox:
            inbox.receive(self._rank, piece)
            inbox.advance()

    def close(self) -> None:
        self._network.inboxes.pop(self.address, None)


class ThreadNetwork:
    """A `Network`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.lock: AbstractContextManager[object] = nullcontext()
        self.inboxes: dict[str, Inbox] = {}  # by address
        self._scheduler = scheduler
        self._addresses = map(str, itertools.count())

    def open(self, inbox: Inbox) -> ThreadLinks:
        address = next(self._addresses)
        self.inboxes[address] = inbox
        return ThreadLinks(self, address)

    def block(self, until: Callable[[], bool], seconds: float | None) -> bool:
        return self._scheduler.block(until, seconds)

    def waker(self) -> Callable[[], None]:
        return partial(self._scheduler.wake, self._scheduler.rank())

    def let_others_run(self, polling: bool) -> None:
        if polling:
            poll_failed(self._scheduler)
        else:
            self._scheduler.offer()
