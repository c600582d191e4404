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
from rankwise.patching import patch

# Virtual seconds that a client gives the other ranks to start its server, which may be elsewhere.
_SERVER_PATIENCE = 10.0

_TCP_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")


def hand_over_at_real_stores(scheduler: Scheduler) -> None:
    """Make a rank give up the turn while it waits for a key, or for a TCPStore's server."""
    get = dist.Store.get
    wait = dist.Store.wait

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
    def wait_in_turn(store: dist.Store, keys: list[str], *timeout: timedelta) -> None:
        await_keys(store, keys, timeout[0] if timeout else None)
        wait(store, keys, *timeout)

    connect_in_turn = _connect_in_turn(scheduler, dist.TCPStore.__init__)
    reason = "a rank that waited in C++ would keep the turn"
    patch(dist.Store, "get", get_in_turn, reason=reason)
    patch(dist.Store, "wait", wait_in_turn, reason=reason)
    patch(dist.TCPStore, "__init__", connect_in_turn, reason=reason)


def _connect_in_turn(scheduler: Scheduler, connect: Callable[..., None]) -> Callable[..., None]:
    served: set[int] = set()
    clients: list[int] = []

    @functools.wraps(connect)
    def connect_in_turn(store: dist.TCPStore, *args: Any, **kwargs: Any) -> None:
        rank = scheduler.caller()
        if rank is None:
            connect(store, *args, **kwargs)
            return
        options = dict(zip(_TCP_PARAMETERS, args, strict=False)) | kwargs
        if not options.get("is_master"):
            clients.append(rank)
            scheduler.block(lambda: options.get("port") in served, _SERVER_PATIENCE)
            connect(store, *args, **kwargs)
            return
        # The clients cannot connect while their server keeps the turn to wait for them.
        position = _TCP_PARAMETERS.index("wait_for_workers")
        if len(args) > position:
            connect(store, *args[:position], False, *args[position + 1 :], **kwargs)
        else:
            connect(store, *args, **kwargs | {"wait_for_workers": False})
        served.add(store.port)
        while clients:
            scheduler.wake(clients.pop())

    return connect_in_turn
