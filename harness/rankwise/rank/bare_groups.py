"""Follows a `ProcessGroupGloo` that a test builds itself, outside `init_process_group`."""

import functools
import itertools
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.dispatch import bare_calls
from rankwise.patching import patch
from rankwise.rank import context, frames, torch_internals
from rankwise.rank.groups import Followed, compact
from rankwise.verdict.signature import Group

_serials = itertools.count()


@functools.cache
def install() -> None:
    bare_calls.intercept()
    build = dist.ProcessGroupGloo.__init__

    @functools.wraps(build)
    def build_and_follow(
        backend: Any, store: Any, rank: Any, size: Any, *args: Any, **kwargs: Any
    ) -> None:
        running = context.running
        by_torch = frames.origin(sys._getframe(1).f_code.co_filename) is frames.Origin.C10D
        if running is None or by_torch or not isinstance(store, dist.Store):
            build(backend, store, rank, size, *args, **kwargs)
            return
        if running.layout.backend.shares_process and size > 1:
            raise RuntimeError(
                "A ProcessGroupGloo waits for its other ranks without handing over, so thread "
                'ranks cannot build one. Use dist.new_group(), or backend="gloo".'
            )
        # It has rank numbers of its own, so its members tell each other theirs through its store.
        # Building it waits for all of them.
        store.set(f"rankwise/{rank}", f"{running.number} {next(_serials)}")
        build(backend, store, rank, size, *args, **kwargs)
        running.observer.groups.note(backend, _identify(backend, store, size))

    reason = "it makes a group that torch does not list"
    patch(dist.ProcessGroupGloo, "__init__", build_and_follow, reason=reason)


def _identify(backend: object, store: dist.Store, size: int) -> Followed | None:
    keys = [f"rankwise/{rank}" for rank in range(size)]
    # Connecting lazily, it has not waited. A member that is none of our ranks sets no key.
    if "TORCH_GLOO_LAZY_INIT" in os.environ or not _has_keys(store, keys):
        return None
    introductions = [store.get(key).decode().split() for key in keys]
    members = [int(number) for number, _ in introductions]
    if len(set(members)) < size:  # one rank is several members, from threads of its own
        return None
    group = Group("bare/" + ".".join(introductions[0]), compact(members))
    timeout: timedelta = torch_internals.timeout_of(backend)
    return Followed.with_timeout(group, timeout)


def _has_keys(store: dist.Store, keys: list[str]) -> bool:
    try:
        return store.check(keys)
    except RuntimeError:  # a store that is written in Python need not have this method
        return False
