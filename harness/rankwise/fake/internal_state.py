"""The private names under which torch keeps the state of a whole process, each with its reason."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rankwise.fake.internals import untraced

_C: Any = torch._C
_c10d: Any = dist.distributed_c10d
_dynamo: Any = importlib.import_module("torch._dynamo")
_fx: Any = importlib.import_module("torch.fx._symbolic_trace")


# Groups and caches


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
    _C._distributed_c10d._set_thread_isolation_mode(True)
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
    # This limit counts the entries of all caches together.
    _dynamo.config.accumulated_recompile_limit *= size


def refuse_second_profiler(owner: Callable[[], int]) -> None:
    """Kineto has one trace for the process, and crashes when two threads each end theirs."""
    profiler: Any = torch.autograd.profiler
    prepare, disable = profiler._prepare_profiler, profiler._disable_profiler
    profiling: int | None = None

    def prepare_if_free(*args: object, **kwargs: object) -> None:
        nonlocal profiling
        if profiling not in (None, owner()):
            raise RuntimeError(
                f"Cannot start a profiler while rank {profiling} is profiling: thread ranks share "
                "one. Profile on one rank only, or run the test on processes with "
                '@pytest.mark.ranks(backend="gloo").'
            )
        prepare(*args, **kwargs)
        profiling = owner()

    def disable_and_free() -> object:
        nonlocal profiling
        if profiling == owner():
            profiling = None
        return disable()

    profiler._prepare_profiler, profiler._disable_profiler = prepare_if_free, disable_and_free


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
