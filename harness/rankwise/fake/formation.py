"""Makes thread groups wherever torch would make gloo or NCCL ones."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from rankwise.dispatch import groups
from rankwise.dispatch.hooks import Stage
from rankwise.fake import group, internals
from rankwise.fake.endpoint import Endpoint
from rankwise.fake.exchange import Exchange
from rankwise.fake.futures import Promises
from rankwise.fake.group import BACKEND, ThreadGroup
from rankwise.fake.scheduler import Scheduler
from rankwise.fake.store import Table, ThreadStore
from rankwise.verdict.operation import Watcher

_SIMULATED = {BACKEND, "gloo", "nccl", "undefined"}


@dataclass
class _Gathering:
    """A group that some of its members have yet to make."""

    exchange: Exchange
    owners: dict[int, int] = field(default_factory=dict)  # thread ranks, by rank in the group


class Formation:
    """Brings the members of each new group together, and gives each its `ThreadGroup`."""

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
        self.left_to_torch: set[str] = set()  # backends

    def install(self) -> None:
        internals.check_names()
        dist.Backend.register_backend(
            BACKEND, self._create, extended_api=True, devices=["cpu", "cuda", "sim"]
        )
        groups.add_hook(Stage.SIMULATE, self._substitute)
        internals.pass_for_gloo_in_monitored_barrier(BACKEND)
        internals.replace_rendezvous(self._rendezvous)
        group.install()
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

    def _substitute(self, proceed: groups.Proceed, request: groups.GroupRequest) -> groups.Made:
        left = request.backend in self.left_to_torch
        return proceed(request) if left else _substitute(proceed, request)

    def _create(self, request: internals.BackendRequest, _options: object) -> ThreadGroup:
        owner = self._scheduler.rank()
        rank = request.group_rank
        size = request.group_size
        if not 0 <= rank < size <= self._size:
            raise ValueError(
                f"Cannot be rank {rank} of {size}: this test has {self._size} thread ranks."
            )
        # `init_group` does not wait, so a rank may make its next world before others join this one.
        key = request.group_id, size, tuple(request.global_ranks_in_group), self._in_init_group
        gathering = self._join(key, rank, size)
        timeout = internals.seconds(request.timeout)
        # Reused ranks skip init_group, so it must leave the schedule as it found it.
        if not self._in_init_group:
            self._await_members(gathering, size, timeout)
        watcher = self._watchers[owner]
        endpoint = Endpoint(
            gathering.exchange, rank, size, self._scheduler, watcher, self._promises, timeout
        )
        return ThreadGroup(endpoint, request.store)

    def _join(self, key: Hashable, rank: int, size: int) -> _Gathering:
        """Take a place in the oldest such group that lacks this rank, or in a new one."""
        gatherings = self._gatherings[key]
        gathering = next((each for each in gatherings if rank not in each.owners), None)
        if gathering is None:
            gathering = _Gathering(Exchange(self._scheduler, size))
            gatherings.append(gathering)
        gathering.owners[rank] = self._scheduler.rank()
        if len(gathering.owners) == size:
            gatherings.remove(gathering)
            if not gatherings:
                del self._gatherings[key]
            for owner in gathering.owners.values():
                self._scheduler.wake(owner)
        return gathering

    def _await_members(self, gathering: _Gathering, size: int, timeout: float | None) -> None:
        self._scheduler.offer()
        if not self._scheduler.block(lambda: len(gathering.owners) == size, timeout):
            absent = [rank for rank in range(size) if rank not in gathering.owners]
            raise dist.DistStoreError(
                f"wait timeout after {timeout:g} s: ranks {absent} of the new group never made it."
            )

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


def _substitute(proceed: groups.Proceed, request: groups.GroupRequest) -> groups.Made:
    """Make a thread group in place of one that would block the thread."""
    asked_for = request.backend  # "gloo", or a list like "cpu:gloo,cuda:nccl"
    if any(part.rpartition(":")[2] not in _SIMULATED for part in asked_for.split(",")):
        return proceed(request)
    options = {**request.options, "device_id": None}  # torch would connect to a device at once
    made, store = proceed(request._replace(backend=dist.Backend(BACKEND), options=options))
    if store is not None and asked_for != "undefined":
        internals.rename_backend(made, asked_for, store)
    return made, store
