"""The private names under which torch keeps the state of a whole process, each with its reason."""

import dis
import functools
import importlib
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from rankwise.fake.internals import untraced
from rankwise.fake.state import Setting
from rankwise.patching import patch

_C: Any = torch._C
_c10d: Any = dist.distributed_c10d
_dynamo: Any = importlib.import_module("torch._dynamo")
_fx: Any = importlib.import_module("torch.fx._symbolic_trace")

# Above the number of any cache that Dynamo itself makes.
_FIRST_RANK_CACHE = 1 << 20


# Groups and caches


def _properties_kept_in_globals() -> dict[str, type]:
    """The properties of torch's `_World` that only return a module global, with its type."""
    found: dict[str, type] = {}
    for name, member in vars(_c10d._World).items():
        if not isinstance(member, property) or member.fget is None:
            continue
        for used in member.fget.__code__.co_names:
            value = vars(_c10d).get(used)
            if isinstance(value, dict | list | set | int):
                found[name] = type(value)
    return found


def new_registries(count: int) -> list[object]:
    """Make empty `_World`s, torch's registries of groups, that share nothing with each other."""
    shared = _properties_kept_in_globals()
    # A class attribute hides each of those properties, so that an instance can have its own value.
    registry_class = type("Registry", (_c10d._World,), dict.fromkeys(shared))
    registries = [registry_class() for _ in range(count)]
    for registry in registries:
        vars(registry).update({name: kind() for name, kind in shared.items()})
    return registries


class _CallersRegistry:
    """Stands in for torch's one registry, and forwards to that of the calling thread's rank."""

    _registries: list[object]
    _owner: Callable[[], int]

    def __init__(self, size: int, owner: Callable[[], int]) -> None:
        # The last is the driver's, whose number is -1.
        object.__setattr__(self, "_registries", new_registries(size + 1))
        object.__setattr__(self, "_owner", owner)

    @untraced
    def __getattr__(self, name: str) -> object:
        return getattr(self._registries[self._owner()], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._registries[self._owner()], name, value)


def ranks_are_isolated() -> bool:
    return isinstance(_c10d._world, _CallersRegistry)


def isolate_ranks(size: int, owner: Callable[[], int]) -> None:
    """Give each rank its own groups, and its own entries in torch's caches."""
    patch(_c10d, "_world", _CallersRegistry(size, owner), reason="each rank has its own groups")
    # C++ looks groups up by name, and pending functional collectives by tensor.
    _C._distributed_c10d._set_thread_isolation_mode(True)
    patch(
        dist.device_mesh.DeviceMesh,
        "_thread_id",
        property(lambda mesh: owner(), lambda mesh, value: None),
        reason="it is part of a mesh's hash, and so of the key of each plan that DTensor caches",
        new=True,  # torch sets it on each mesh
    )
    _isolate_compiled_code(size, owner)


def _isolate_compiled_code(size: int, owner: Callable[[], int]) -> None:
    """Dynamo caches on the code object, and takes `dist.get_rank()` for a constant."""
    name = "set_eval_frame_isolate_recompiles_id"
    choose_cache = getattr(_dynamo.eval_frame, name, None)
    if choose_cache is None:
        torch.compiler.set_stance("force_eager")
        return

    @untraced
    def choose_ranks_cache(cache: int) -> object:
        if cache < _FIRST_RANK_CACHE:
            # Dynamo's default cache and the driver are both numbered -1.
            cache = _FIRST_RANK_CACHE + (cache + 1) * (size + 1) + (owner() + 1)
        return choose_cache(cache)

    patch(_dynamo.eval_frame, name, choose_ranks_cache, reason="each rank compiles its own code")
    patch(
        _dynamo.config,
        "accumulated_recompile_limit",
        _dynamo.config.accumulated_recompile_limit * size,
        reason="it counts the entries of all ranks' caches together",
        new=True,  # a config module keeps its values out of its namespace
    )


def leave_out_flight_recorder() -> None:
    """Keep torch from hooking its flight recorder to each group, as 2.16 does."""
    name = "_maybe_attach_flight_recorder"
    if hasattr(_c10d, name):
        reason = "the process has one recorder, which warns whenever another rank makes a group"
        patch(_c10d, name, lambda *args, **kwargs: None, reason=reason)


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

    reason = "a second rank that profiles would crash the process"
    patch(profiler, "_prepare_profiler", prepare_if_free, reason=reason)
    patch(profiler, "_disable_profiler", disable_and_free, reason=reason)


# Tracing


def compiling() -> bool:
    """Say whether the calling thread holds Dynamo's lock."""
    return bool(_dynamo.convert_frame.compile_lock._is_owned())


def tracing() -> bool:
    """Say whether the running rank holds Dynamo's lock, or FX's patches of nn.Module."""
    return _fx.CURRENT_PATCHER is not None or compiling()


class SuspendedTracing:
    """Releases the running rank's Dynamo lock and reverts its FX patches, until `resume`."""

    def __init__(self) -> None:
        self._patcher = _fx.CURRENT_PATCHER
        _fx.CURRENT_PATCHER = None
        if self._patcher is not None:
            for change in reversed(self._patcher.patches_made):
                change.revert()
        self._lock = _dynamo.convert_frame.compile_lock._release_save() if compiling() else None

    def resume(self) -> None:
        if self._lock is not None:
            _dynamo.convert_frame.compile_lock._acquire_restore(self._lock)
        _fx.CURRENT_PATCHER = self._patcher
        if self._patcher is not None:
            self._patcher.reapply_all_patches()


# Global state, most of it behind a public function or context manager that has no getter

# In these modules, a global that a function assigns to is a mode or a setting of the process.
_MODULES_WITH_STATE = (
    "torch.autograd.forward_ad",
    "torch._dynamo.distributed",
    "torch._dynamo.eval_frame",
    "torch.distributed.tensor._random",
    "torch.fx._symbolic_trace",
    "torch.fx.experimental.proxy_tensor",
    "torch.fx.traceback",
    "torch.utils._device",
    "torch.utils._python_dispatch",
)

# Each has a `_get_` and a `_set_` function. Other such pairs are per thread, or take arguments.
_SWITCHES = (
    "deterministic_fill_uninitialized_memory",
    "mkldnn_enabled",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
)


@functools.cache
def global_variables() -> dict[object, Sequence[str]]:
    """The attributes of torch's modules and objects that each rank needs its own value of."""
    variables: dict[object, Sequence[str]] = {}
    for module in map(importlib.import_module, _MODULES_WITH_STATE):
        # `SuspendedTracing` swaps the patcher, together with its patches.
        variables[module] = sorted(_assigned_globals(module) - {"CURRENT_PATCHER"})
    # Other modules assign to these.
    variables[torch.compiler] = [name for name in vars(torch.compiler) if name.endswith("_flag")]
    # Hooks on every module, which CommDebugMode and FlopCounterMode add.
    modules = torch.nn.modules.module
    variables[modules] = [name for name in vars(modules) if name.startswith("_global_")]
    # loss_parallel adds handlers here, and removes them when it ends.
    dtensor = importlib.import_module("torch.distributed.tensor").DTensor
    variables[dtensor._op_dispatcher] = ["_custom_op_handlers"]
    return variables


def _assigned_globals(module: ModuleType) -> set[str]:
    """The globals of a module that its functions assign to."""
    loader = SourceFileLoader(module.__name__, str(module.__file__))
    top = loader.get_code(module.__name__)
    store = dis.opmap["STORE_GLOBAL"]
    names: set[str] = set()
    pending = list(top.co_consts) if top else []
    while pending:
        code = pending.pop()
        if not isinstance(code, CodeType):
            continue
        pending += code.co_consts
        if store in code.co_code[::2]:  # Disassembling every function would be slow.
            names.update(each.argval for each in dis.get_instructions(code) if each.opcode == store)
    return names


def global_flags() -> list[Setting]:
    """The settings that torch keeps in C++ for the whole process."""
    flags: list[Setting] = [
        (_deterministic_mode, _set_deterministic_mode),
        (_anomaly_mode, lambda mode: _C.set_anomaly_enabled(*mode)),
        (_matmul_precision, lambda name: torch.set_float32_matmul_precision(name or "highest")),
    ]
    for place in (("generic", "all"), ("cuda", "matmul"), ("mkldnn", "matmul")):
        getter = functools.partial(_C._get_fp32_precision_getter, *place)
        setter = functools.partial(_C._set_fp32_precision_setter, *place)
        flags.append((getter, setter))
    for name in _SWITCHES:
        flags.append((getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")))
    for name in dir(_C):
        if name.startswith("_set_sdp_use_"):
            kernel = name.removeprefix("_set_sdp_use_")
            flags.append((getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, name)))
    return flags


def _deterministic_mode() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


def _set_deterministic_mode(mode: tuple[bool, bool]) -> None:
    enabled, warn_only = mode
    _C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def _anomaly_mode() -> tuple[bool, bool]:
    return _C.is_anomaly_enabled(), _C.is_anomaly_check_nan_enabled()


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set through `fp32_precision`, which has flags of its own.
        return None
