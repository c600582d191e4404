"""Lets ranks meet through a FileStore or TCPStore of their own, whose waits would keep the turn.

Another process may write to such a store, so a wait on one polls and proves no deadlock.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.fake import internals
from rankwise.fake.scheduler import Scheduler
from rankwise.fake.sleep import poll_failed
from rankwise.fake.store import ThreadStore

# Virtual seconds that a client gives the other ranks to start its server, which may be elsewhere.
_SERVER_PATIENCE = 10.0


def hand_over_at_real_stores(scheduler: Scheduler) -> None:
    store_class: Any = dist.Store
    get, wait = store_class.get, store_class.wait

    def await_keys(store: Any, keys: Sequence[str], timeout: timedelta | None) -> None:
        if scheduler.caller() is None or isinstance(internals.innermost_store(store), ThreadStore):
            return
        scheduler.offer()
        limit = (store.timeout if timeout is None else timeout).total_seconds()
        start = scheduler.now
        while not store.check(list(keys)):
            if 0 < limit <= scheduler.now - start:
                raise dist.DistStoreError(f"wait timeout after {limit:g} s, keys: {list(keys)}")
            poll_failed(scheduler)

    @internals.untraced
    @functools.wraps(get)
    def get_in_turn(store: dist.Store, key: str) -> object:
        await_keys(store, [key], None)
        return get(store, key)

    @internals.untraced
    @functools.wraps(wait)
    def wait_in_turn(store: dist.Store, keys: Sequence[str], *timeout: timedelta) -> None:
        await_keys(store, keys, next(iter(timeout), None))
        wait(store, keys, *timeout)

    store_class.get, store_class.wait = get_in_turn, wait_in_turn
    tcp_class: Any = dist.TCPStore
    tcp_class.__init__ = _connect_in_turn(scheduler, tcp_class.__init__)


def _connect_in_turn(scheduler: Scheduler, connect: Callable[..., None]) -> Callable[..., None]:
    served: set[int] = set()
    clients: list[int] = []
    names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")

    @functools.wraps(connect)
    def connect_in_turn(store: dist.TCPStore, *args: Any, **kwargs: Any) -> None:
        rank = scheduler.caller()
        if rank is None:
            connect(store, *args, **kwargs)
            return
        options = dict(zip(names, args, strict=False)) | kwargs
        if not options.get("is_master"):
            clients.append(rank)
            scheduler.block(lambda: options.get("port") in served, _SERVER_PATIENCE)
            connect(store, *args, **kwargs)
            return
        # The clients cannot connect while their server keeps the turn to wait for them.
        if len(args) >= len(names):
            connect(store, *args[: len(names) - 1], False, *args[len(names) :], **kwargs)
        else:
            connect(store, *args, **kwargs | {"wait_for_workers": False})
        served.add(store.port)
        while clients:
            scheduler.wake(clients.pop())

    return connect_in_turn
