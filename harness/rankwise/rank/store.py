"""The store at which process ranks meet. Rank 0 serves it, on a socket that it has inherited."""

import socket
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.rank import torch_internals
from rankwise.rank.messages import Placement

# The supervisor keeps the time, and stops its clock for a debugger. Torch's own limits would not.
NEVER = timedelta(days=7)


def connect(placement: Placement, listener: socket.socket | None) -> dist.TCPStore:
    """Whoever has the listener serves the store, for as long as the result is kept."""
    if placement.store is None:
        raise ValueError("process ranks need the address of a store")
    return dist.TCPStore(
        *placement.store,
        is_master=listener is not None,
        timeout=NEVER,
        wait_for_workers=False,
        multi_tenant=True,  # so that a test can ask to serve MASTER_PORT, and gets this server
        master_listen_fd=listener.detach() if listener else None,
    )


def offer_to_the_test(store: dist.TCPStore, size: int) -> None:
    """Have the test's own `init_process_group` use this store, if it is given its port.

    Torch's rank 0 would wait for the others to connect, where no verdict can see it. And a second
    world would find the first one's keys, with addresses that are closed by then.
    """
    meetings: Counter[int] = Counter()  # by the size of the world

    def meet(
        elsewhere: Callable[..., dist.Store],
        host: str,
        port: int,
        rank: int,
        world_size: int,
        timeout: timedelta,
        *options: Any,
    ) -> dist.Store:
        if port != store.port:
            return elsewhere(host, port, rank, world_size, timeout, *options)
        meetings[world_size] += 1
        client = dist.TCPStore(store.host, port, timeout=timeout)
        return dist.PrefixStore(f"{world_size}.{meetings[world_size]}", client)

    torch_internals.around_making_a_store(meet)
    # The test's time starts with its first rank, so none may still be starting by then.
    if store.add("rankwise/started", 1) == size:
        store.set("rankwise/all started", "")
    store.wait(["rankwise/all started"])
