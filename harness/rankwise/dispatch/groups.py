"""Runs hooks around the making of each process group."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from rankwise.dispatch import internals
from rankwise.dispatch.hooks import Chain, Stage


class GroupRequest(NamedTuple):
    """What torch is asked to make a group from."""

    size: int
    rank: int  # within the group
    members: Sequence[int]  # global ranks; empty for the default group
    backend: str
    store: dist.Store
    name: str
    options: Mapping[str, Any]  # torch's other arguments, such as `timeout` and `device_id`


# A rank that is no member gets torch's placeholder for a group, and no store.
Made = tuple[dist.ProcessGroup, dist.Store | None]
Proceed = Callable[[GroupRequest], Made]


def add_hook(stage: Stage, hook: Callable[[Proceed, GroupRequest], Made]) -> None:
    """Pass every later request for a group through `hook`."""
    _intercept().add(stage, hook)


def make(request: GroupRequest) -> Made:
    """Pass a request through every hook that there is now."""
    return _intercept().run(request)


@functools.cache
def _intercept() -> Chain[[GroupRequest], Made]:
    original = internals.group_maker()

    def ask_torch(request: GroupRequest) -> Made:
        size, rank, members, backend, store, name, options = request
        made: Made = original(size, rank, members, backend, store, name, **options)
        return made

    chain = Chain(ask_torch)

    @internals.untraced
    @functools.wraps(original)
    def make_group(
        group_size: int,
        group_rank: int,
        global_ranks_in_group: Sequence[int],
        backend: str,
        store: dist.Store,
        group_name: str,
        **options: Any,
    ) -> Made:
        return chain.run(
            GroupRequest(
                group_size, group_rank, global_ranks_in_group, backend, store, group_name, options
            )
        )

    internals.replace_group_maker(make_group)
    return chain
