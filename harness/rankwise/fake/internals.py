"""The private names of torch that the simulated group relies on, each with its reason."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_F = TypeVar("_F", bound=Callable[..., Any])

_C: Any = torch._C
_native: Any = _C._distributed_c10d
_c10d: Any = dist.distributed_c10d
_Key = _C.DispatchKey

# What chaining a future returns; the public torch.futures.Future is a subclass.
Future: Any = _C.Future

# Torch's C++ falls back from a new name to its old one, so overriding both would recurse.
_RENAMED = {
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "alltoall_base": "all_to_all_single",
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


def untraced(function: _F) -> _F:
    """Keep torch.compile out of a function that a compiled one calls at a graph break.

    Unlike torch.compiler.disable, this adds no frame and no time to a call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    # And this keeps it from being inlined.
    vars(function)["_torchdynamo_disable"] = True
    return function


def seconds(timeout: timedelta | None) -> float | None:
    """Return a timeout that was asked for: torch passes zero, -1 ms or its default for none."""
    if timeout is None or not timedelta(0) < timeout < _c10d.default_pg_timeout:
        return None
    return timeout.total_seconds()


# Operators


def signature(operator: Any) -> tuple[list[str], bool]:
    """Return the names of an operator's arguments, and whether it also returns its first."""
    schema = operator._schema
    return [argument.name for argument in schema.arguments], len(schema.returns) == 2


def is_meta(keys: Any) -> bool:
    return bool(keys.has(_Key.Meta))


_BACKENDS = _C._dispatch_keyset_full_after(_Key.BackendSelect)


def redispatch(operator: Any, keys: Any, args: Sequence[object]) -> object:
    return operator.redispatch(keys & _BACKENDS, *args)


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
    return bool(_C._current_graph_task_id() != -1)


def accumulating_gradient() -> bool:
    """Say whether the caller is in a hook on a parameter, as DDP is when it starts a bucket."""
    return isinstance(_C._current_autograd_node(), _C._functions.AccumulateGrad)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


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


def redirect_groups(
    substitute: str, simulates: Callable[[str], bool], rendezvous: Callable[..., object]
) -> None:
    """Make groups on `substitute` in place of other backends, which would block the thread."""
    make_group, get_backend = _c10d._new_process_group_helper, _c10d.get_backend

    @functools.wraps(make_group)
    def make_substitute(
        size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> object:
        if not simulates(backend):
            return make_group(size, rank, ranks, backend, *args, **kwargs)
        # With a device, torch would connect to it at once.
        kwargs["device_id"] = None
        group, store = make_group(size, rank, ranks, dist.Backend(substitute), *args, **kwargs)
        if store is not None and backend != "undefined":
            _c10d._world.pg_map[group] = backend, store  # get_backend gives what was asked for
        return group, store

    @functools.wraps(get_backend)
    def get_backend_or_gloo(group: dist.ProcessGroup | None = None) -> object:
        backend = get_backend(group)
        # monitored_barrier refuses any backend that is not called gloo.
        if backend == substitute and sys._getframe(1).f_code.co_name == "monitored_barrier":
            return dist.Backend.GLOO
        return backend

    _c10d._new_process_group_helper = make_substitute
    _c10d.get_backend = get_backend_or_gloo
    _c10d.rendezvous = rendezvous


def innermost_store(store: dist.Store) -> dist.Store:
    prefixed: Any = store
    return prefixed._underlying_non_prefix_store if isinstance(store, dist.PrefixStore) else store
