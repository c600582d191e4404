"""Makes thread groups wherever torch would make gloo or NCCL ones."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from rankwise.fake import group, internals
from rankwise.fake.channel import Channel
from rankwise.fake.futures import Promises
from rankwise.fake.group import BACKEND, ThreadGroup
from rankwise.fake.member import Member
from rankwise.fake.scheduler import Scheduler
from rankwise.fake.store import Table, ThreadStore
from rankwise.verdict.operation import Watcher

_SIMULATED = {BACKEND, "gloo", "nccl", "undefined"}


@dataclass
class _Gathering:
    """A group that some of its members have yet to make."""

    channel: Channel
    owners: dict[int, int] = field(default_factory=dict)  # thread ranks, by rank in the group


class Formation:
    def __init__(self, size: int, scheduler: Scheduler, watchers: Sequence[Watcher]) -> None:
        self._size = size
        self._scheduler = scheduler
        self._watchers = watchers
        self._promises = Promises(scheduler)
        self._gatherings: defaultdict[Hashable, list[_Gathering]] = defaultdict(list)
        self._tables: defaultdict[Hashable, Table] = defaultdict(Table)
        self._connections: Counter[tuple[int, str]] = Counter()
        # Torch holds only the C++ half of a store that is written in Python.
        self._stores: list[ThreadStore] = []
        # Torch would build this for each rank, which is quadratic.
        self._all_ranks = {rank: rank for rank in range(size)}
        self._in_init_group = False

    def install(self) -> None:
        dist.Backend.register_backend(
            BACKEND, self._create, extended_api=True, devices=["cpu", "cuda", "sim"]
        )
        internals.redirect_groups(BACKEND, self._simulates, self._rendezvous)
        self._library = group.install()
        self._promises.install()

    def init_group(self) -> None:
        if dist.is_initialized():
            raise ValueError("This rank already has a default process group.")
        rank = self._scheduler.rank()
        self._in_init_group = True
        try:
            internals.init_default_group(BACKEND, self._connect(""), rank, self._all_ranks)
        finally:
            self._in_init_group = False

    def _simulates(self, backend: str) -> bool:
        """Say whether to stand in for a backend: "gloo", or a list like "cpu:gloo,cuda:nccl"."""
        return all(part.rpartition(":")[2] in _SIMULATED for part in backend.split(","))

    def _create(self, request: Any, _options: object) -> ThreadGroup:
        scheduler, owner = self._scheduler, self._scheduler.rank()
        rank, size = request.group_rank, request.group_size
        if not 0 <= rank < size <= self._size:
            raise ValueError(
                f"Cannot be rank {rank} of {size}: this test has {self._size} thread ranks."
            )
        key = request.group_id, size, tuple(request.global_ranks_in_group)
        gatherings = self._gatherings[key]
        gathering = next((each for each in gatherings if rank not in each.owners), None)
        if gathering is None:
            gathering = _Gathering(Channel(scheduler, size))
            gatherings.append(gathering)
        owners = gathering.owners
        owners[rank] = owner
        if len(owners) == size:
            gatherings.remove(gathering)
            if not gatherings:
                del self._gatherings[key]
            for other in owners.values():
                scheduler.wake(other)

        timeout = internals.seconds(request.timeout)
        # Reused ranks skip init_group, so it must leave the schedule as it found it.
        if not self._in_init_group:
            scheduler.offer()
            if not scheduler.block(lambda: len(owners) == size, timeout):
                absent = [other for other in range(size) if other not in owners]
                raise dist.DistStoreError(
                    f"wait timeout after {timeout:g} s: ranks {absent} of the new group never "
                    "made it."
                )
        member = Member(
            gathering.channel, rank, size, scheduler, self._watchers[owner], self._promises, timeout
        )
        return ThreadGroup(member, request.store)

    def _rendezvous(
        self, url: str, rank: int = -1, world_size: int = -1, **_options: object
    ) -> Iterator[tuple[dist.Store, int, int]]:
        """Meet for a test's own init_process_group, in memory whatever the address."""
        parts = urlparse(url)
        query = dict(parse_qsl(parts.query))

        def setting(name: str, given: int) -> int:
            if given != -1:
                return given
            value = query.get(name)
            if value is None and parts.scheme == "env":
                value = os.environ.get(name.upper())
            if value is None:
                raise ValueError(
                    f"init_method={url!r} does not give this process's {name}. "
                    f"Pass {name}= to init_process_group."
                )
            return int(value)

        rank, world_size = setting("rank", rank), setting("world_size", world_size)
        yield self._connect(parts._replace(query="").geturl()), rank, world_size

    def _connect(self, address: str) -> ThreadStore:
        # Meeting at an address again finds an empty store, as it does with a file or a port.
        visitor = self._scheduler.rank(), address
        self._connections[visitor] += 1
        store = ThreadStore(self._scheduler, self._tables[address, self._connections[visitor]])
        self._stores.append(store)
        return store
