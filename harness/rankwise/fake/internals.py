"""Every private name of torch that thread ranks rely on, each with its reason."""

import functools
import importlib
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
_dynamo: Any = importlib.import_module("torch._dynamo")
_fx: Any = importlib.import_module("torch.fx._symbolic_trace")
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
        *("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"),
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


class _Registry:
    """One rank's groups: torch's `_World`, which itself keeps most of them in module globals."""

    def __init__(self) -> None:
        self.default_pg = None
        self.group_count = 0
        self.comms: list[object] = []
        for name in (
            *("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config"),
            *("tags_to_pg", "pg_to_tag", "pg_coalesce_state"),
        ):
            setattr(self, name, {})

    pg_config_info = _c10d._World.pg_config_info


class _CallersRegistry:
    def __init__(self, size: int, owner: Callable[[], int]) -> None:
        # The last is the host's.
        vars(self).update(_registries=[_Registry() for _ in range(size + 1)], _owner=owner)

    @untraced
    def __getattr__(self, name: str) -> object:
        return getattr(self._registries[self._owner()], name)  # type: ignore[index, operator]

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._registries[self._owner()], name, value)  # type: ignore[index, operator]


def ranks_are_isolated() -> bool:
    return isinstance(_c10d._world, _CallersRegistry)


def isolate_ranks(size: int, owner: Callable[[], int]) -> None:
    """Give each rank its own groups, and its own entries in torch's caches."""
    _c10d._world = _CallersRegistry(size, owner)
    # C++ looks groups up by name, and pending functional collectives by tensor.
    _native._set_thread_isolation_mode(True)
    # This is part of a mesh's hash, and so of the key of each plan that DTensor caches.
    mesh: Any = dist.device_mesh.DeviceMesh
    mesh._thread_id = property(lambda _: owner(), lambda _, value: None)
    _isolate_compiled_code(size, owner)


def _isolate_compiled_code(size: int, owner: Callable[[], int]) -> None:
    # Dynamo caches on the code object, and takes dist.get_rank() for a constant.
    choose_cache = getattr(_dynamo.eval_frame, "set_eval_frame_isolate_recompiles_id", None)
    if choose_cache is None:
        torch.compiler.set_stance("force_eager")
        return
    first = 1 << 20

    @untraced
    def choose_ranks_cache(cache: int) -> object:
        if cache < first:
            cache = first + (cache + 1) * (size + 1) + owner() + 1
        return choose_cache(cache)

    _dynamo.eval_frame.set_eval_frame_isolate_recompiles_id = choose_ranks_cache


# Tracing


def compiling() -> bool:
    return bool(_dynamo.convert_frame.compile_lock._is_owned())


def tracing() -> bool:
    """Say whether the running rank holds Dynamo's lock, or FX's patches of nn.Module."""
    return _fx.CURRENT_PATCHER is not None or compiling()


class SuspendedTracing:
    """Takes the running rank's lock and patches out of the other ranks' way."""

    def __init__(self) -> None:
        self._patcher, _fx.CURRENT_PATCHER = _fx.CURRENT_PATCHER, None
        if self._patcher is not None:
            for patch in reversed(self._patcher.patches_made):
                patch.revert()
        self._lock = _dynamo.convert_frame.compile_lock._release_save() if compiling() else None

    def resume(self) -> None:
        if self._lock is not None:
            _dynamo.convert_frame.compile_lock._acquire_restore(self._lock)
        _fx.CURRENT_PATCHER = self._patcher
        if self._patcher is not None:
            self._patcher.reapply_all_patches()


# Global state, most of it behind a public function or context manager that has no getter

_VARIABLES = {
    "torch.autograd.forward_ad": ["_current_level"],
    "torch.compiler": ["_is_compiling_flag", "_is_exporting_flag", "_is_non_strict_tracing_flag"],
    "torch._dynamo.distributed": ["_COMPILE_PG", "_GUARD_PG"],
    "torch._dynamo.eval_frame": ["_stance"],
    "torch.distributed.tensor._random": ["_rng_tracker"],
    "torch.fx._symbolic_trace": ["_is_fx_tracing_flag"],
    "torch.fx.experimental.proxy_tensor": ["_CURRENT_MAKE_FX_TRACER"],
    "torch.fx.traceback": ["should_preserve_node_meta", "current_meta"],
    "torch.utils._device": ["CURRENT_DEVICE"],
    "torch.utils._python_dispatch": [
        "_is_in_torch_dispatch_mode",
        "_is_in_non_infra_torch_dispatch_mode",
        "_is_in_any_mode_without_ignore_compile_internals",
    ],
}


def global_variables() -> dict[Any, Sequence[str]]:
    variables: dict[Any, Sequence[str]] = {
        importlib.import_module(module): names for module, names in _VARIABLES.items()
    }
    # Hooks on every module, which CommDebugMode and FlopCounterMode add.
    modules = torch.nn.modules.module
    variables[modules] = [name for name in vars(modules) if name.startswith("_global_")]
    # loss_parallel adds handlers here, and removes them when it ends.
    dtensor = importlib.import_module("torch.distributed.tensor").DTensor
    variables[dtensor._op_dispatcher] = ["_custom_op_handlers"]
    return variables


def global_flags() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    flags: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (
            lambda: (
                _C._get_deterministic_algorithms(),
                _C._get_deterministic_algorithms_warn_only(),
            ),
            lambda mode: _C._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
        ),
        (
            lambda: (_C.is_anomaly_enabled(), _C.is_anomaly_check_nan_enabled()),
            lambda mode: _C.set_anomaly_enabled(*mode),
        ),
        (_matmul_precision, lambda name: torch.set_float32_matmul_precision(name or "highest")),
    ]
    for place in (("generic", "all"), ("cuda", "matmul"), ("mkldnn", "matmul")):
        flags.append(
            (
                functools.partial(_C._get_fp32_precision_getter, *place),
                functools.partial(_C._set_fp32_precision_setter, *place),
            )
        )
    for name in (
        *("deterministic_fill_uninitialized_memory", "mkldnn_enabled"),
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    ):
        flags.append((getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")))
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        flags.append((getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")))
    return flags


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set through `fp32_precision`, which has flags of its own.
        return None
