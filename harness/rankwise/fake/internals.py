"""The private names of torch that the simulated group relies on, each with its reason."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from rankwise.dispatch.internals import NO_BACKWARD, current_backward
from rankwise.dispatch.internals import Future as Future
from rankwise.dispatch.internals import at_end_of_backward as at_end_of_backward
from rankwise.dispatch.internals import untraced as untraced
from rankwise.patching import patch

# Torch's stubs lack most of the names below.
_C: Any = torch._C
_native: Any = _C._distributed_c10d
_c10d: Any = dist.distributed_c10d
_Key = _C.DispatchKey

# What torch gives the function that makes a registered backend's group.
BackendRequest = torch._C._distributed_c10d._DistributedBackendOptions

# Torch's C++ falls back from a new name to its old one, so overriding both would recurse.
_RENAMED = {
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "gather_into_tensor": "gather_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
}

# The methods of a group that start a call, whatever this version of torch names them.
GROUP_METHODS = [
    name
    for name in dir(dist.ProcessGroup)
    if name.lstrip("_").startswith(
        ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
    )
    and not hasattr(dist.ProcessGroup, _RENAMED.get(name, ""))
]


def check_names() -> None:
    """Raise AttributeError now, not in a test, if torch lacks what the functions below use."""
    attrgetter(
        "_ExcludeDispatchKeyGuard",
        "_current_autograd_node",
        "_functions.AccumulateGrad",
        "_get_privateuse1_backend_name",
        "_distributed_c10d._allow_inflight_collective_as_graph_input",
        "_distributed_c10d.FakeProcessGroup._create_internal",
        "_distributed_c10d.PrefixStore._underlying_non_prefix_store",
        "_distributed_c10d.ProcessGroup._register_backend",
        "_distributed_c10d.ProcessGroup._set_default_backend",
    )(_C)
    attrgetter("_process_group_name", "_update_default_pg", "default_pg_timeout")(_c10d)


def seconds(timeout: timedelta | None) -> float | None:
    """Return a timeout that was asked for: torch passes zero, -1 ms or its default for none."""
    if timeout is None or not timedelta(0) < timeout < _c10d.default_pg_timeout:
        return None
    return timeout.total_seconds()


# Calls

_OBSERVERS = functools.reduce(
    lambda keys, name: keys | _C.DispatchKeySet(getattr(_Key, name)),
    (
        *("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"),
        *("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1"),
        *("PythonTLSSnapshot", "PreDispatch", "Functionalize"),
        *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
    ),
    _C.DispatchKeySet(_Key.Python),
)


class raw_tensor_access(AbstractContextManager[None]):
    """Move data as gloo does: unseen by autograd, version counters, autocast and modes."""

    def __enter__(self) -> None:
        self._guards = _C._ExcludeDispatchKeyGuard(_OBSERVERS), _C.DisableTorchFunction()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in self._guards:
            guard.__exit__(None, None, None)


def premultiplier(reduce_op: Any) -> float | torch.Tensor:
    """Return the factor of a PREMUL_SUM, which older versions show only to pickle."""
    factor: float | torch.Tensor = reduce_op.__getstate__()[1]
    return factor


def in_backward() -> bool:
    return current_backward() != NO_BACKWARD


def accumulating_gradient() -> bool:
    """Say whether the caller is in a hook on a parameter, as DDP is when it starts a bucket."""
    return isinstance(_C._current_autograd_node(), _C._functions.AccumulateGrad)


def tracks_inflight() -> bool:
    """Say whether torch keeps each work, for `wait_tensor` in a compiled graph to wait on."""
    return bool(_native._allow_inflight_collective_as_graph_input())


def forget_inflight(work: dist.Work) -> None:
    if tracks_inflight():
        dist.Work.synchronize(work)


# Groups


def attach_placeholder_backend(group: Any, rank: int, size: int) -> None:
    """Give a group somewhere to keep its name and list its devices. No call reaches it."""
    options = _native.FakeProcessGroup.Options()
    options.error_on_collective = True
    backend = _native.FakeProcessGroup._create_internal(rank, size, options)
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(kind)
    for device in ("cpu", "cuda", _C._get_privateuse1_backend_name()):
        group._register_backend(torch.device(device), kind, backend)


def init_default_group(backend: str, store: dist.Store, rank: int, ranks: dict[int, int]) -> None:
    """Do what init_process_group does, less its work in proportion to the number of ranks."""
    group, _ = _c10d._new_process_group_helper(
        len(ranks),
        rank,
        [],
        dist.Backend(backend),
        dist.PrefixStore("default_pg", store),
        _c10d._process_group_name([], use_hashed_name=False),
        timeout=_c10d.default_pg_timeout,
        group_desc="default_pg",
    )
    _c10d._update_default_pg(group)
    _c10d._world.pg_group_ranks[group] = ranks


def rename_backend(group: dist.ProcessGroup, backend: str, store: dist.Store) -> None:
    """Make `get_backend` give this name for a group."""
    _c10d._world.pg_map[group] = backend, store


def pass_for_gloo_in_monitored_barrier(name: str) -> None:
    """Let `monitored_barrier` take a backend's groups. `test_canaries.py` watches the frame."""
    get_backend = _c10d.get_backend

    @functools.wraps(get_backend)
    def get_backend_or_gloo(group: dist.ProcessGroup | None = None) -> object:
        backend = get_backend(group)
        if backend == name and sys._getframe(1).f_code.co_name == "monitored_barrier":
            return dist.Backend.GLOO
        return backend

    reason = "monitored_barrier refuses any backend that is not called gloo"
    patch(_c10d, "get_backend", get_backend_or_gloo, reason=reason)


def replace_rendezvous(rendezvous: Callable[..., object]) -> None:
    patch(_c10d, "rendezvous", rendezvous, reason="meeting at a port or a file blocks the thread")


def innermost_store(store: dist.Store) -> dist.Store:
    prefixed: Any = store
    return prefixed._underlying_non_prefix_store if isinstance(store, dist.PrefixStore) else store
