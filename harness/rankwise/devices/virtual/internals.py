"""Every private name of torch that the virtual GPUs need, each with its reason."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.cuda.jiterator
import torch.cuda.nccl
from torch.distributed.device_mesh import DeviceMesh

from rankwise.devices.virtual import data_parallel
from rankwise.patching import patch

_C: Any = torch._C
_aten: Any = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Attention = Callable[..., tuple[torch.Tensor, ...]]
_REASON = "virtual GPUs take the place of CUDA"

Operator = torch._ops.OpOverload

# Taken before it is replaced.
set_device_index: Callable[[int], None] = _C._accelerator_setDeviceIndex
# The module that has `summon_full_params` of FSDP1.
FSDP1_UNSHARDING = "torch.distributed.fsdp._unshard_param_utils"

# The operators among which scaled_dot_product_attention chooses.
flash_attention: _Attention = _aten._scaled_dot_product_flash_attention.default
efficient_attention: _Attention = _aten._scaled_dot_product_efficient_attention.default
plain_attention: _Attention = _aten._scaled_dot_product_attention_math.default
cpu_attention: _Attention = _aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward: _Attention = (
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
)

# torch withdraws a library's kernels when the library is collected.
_libraries: list[torch.library.Library] = []


def lasting_library(namespace: str, kind: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, kind))
    return _libraries[-1]


def operator(name: str, overload: str = "") -> Operator:
    namespace, _, name = name.partition("::")
    op: Operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    return op


def arguments_of(op: Operator) -> list[Any]:
    """Their names and types, and whether they are written to."""
    return list(op._schema.arguments)


def has_kernel(op: Operator, key: str) -> bool:
    """Whether a kernel is registered at this very dispatch key."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def aten_operators(key: str) -> set[str]:
    """Torch's own operators that have a kernel at this very dispatch key."""
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return {name for name in names if name.startswith("aten::")}


def operators_in_cuda_cpp() -> Iterator[str]:
    """Those outside aten whose kernel for cuda is compiled, and so may call CUDA itself."""
    for name in _C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if name.startswith("aten::"):
            continue
        compiled = re.search(
            r"^CUDA: registered at (.*\.(cu|cpp|cc)):", _C._dispatch_dump(name), re.M
        )
        # A collective's kernel only hands it to a group.
        if compiled and not compiled[1].endswith("c10d/Ops.cpp"):
            yield name


def is_composite(op: Operator) -> bool:
    kinds = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
    return any(has_kernel(op, f"Composite{kind}") for kind in kinds)


def decompose(name: str, *args: object) -> Any:
    """Run the kernel that an operator has for devices with none of their own."""
    return operator(name)._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args)


def address_of(value: Any) -> int:
    """That of the C++ object behind a tensor, a storage or a generator."""
    with _C.DisableTorchFunction():
        address: int = value._cdata
    return address


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own calls from the user's function modes and dispatch modes."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        yield


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel, which autocast has already passed by the time that it runs."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _C._DisableAutocast():
            return function(*args, **kwargs)

    return call


def never_compiled(function: _Function) -> _Function:
    """Keep dynamo out of a function that C++ may call in the middle of compiled code.

    `torch.compiler.disable` would import dynamo, which takes seconds.
    """
    if hasattr(function, "__code__"):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def keep_backward_on_its_thread() -> None:
    """Call it while there are no devices yet.

    Autograd starts a thread for each device at a process's first backward, after which no fork of
    it can run backward. So that one is run here, and later ones never ask for those threads.
    """
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).clone().backward()

    class Engine(type(torch.autograd.Variable._execution_engine)):  # type: ignore[misc]
        """Autograd's entry point."""

        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*args, **kwargs)

    never_compiled(Engine.run_backward)
    patch(torch.autograd.Variable, "_execution_engine", Engine(), reason=_REASON)


def replace_streams(stream_base: type, event_base: type) -> None:
    """Build torch's own stream and event classes again, on other bases."""
    patch(_C, "_CudaStreamBase", stream_base, reason=_REASON)
    patch(_C, "_CudaEventBase", event_base, reason=_REASON)
    rebuilt = importlib.reload(torch.cuda.streams)
    for name in ("Stream", "ExternalStream", "Event"):
        patch(torch.cuda, name, getattr(rebuilt, name), reason=_REASON)


def replace_runtime(runtime: Any) -> None:
    """Put a `Runtime` under `torch.cuda`. A CPU build lacks most of these names."""

    def nothing(*args: object) -> None:
        pass

    functions: dict[str, Any] = {
        "_cuda_getDeviceCount": lambda: runtime.count,
        "_cuda_getDevice": _C._accelerator_getDeviceIndex,
        "_cuda_setDevice": runtime.set_device,
        "_accelerator_setDeviceIndex": runtime.set_device,
        "_cuda_exchangeDevice": runtime.exchange_device,
        "_cuda_maybeExchangeDevice": runtime.exchange_device,
        "_cuda_getCurrentStream": runtime.current_stream,
        "_cuda_getCurrentRawStream": lambda index: runtime.current_stream(index)[0],
        "_cuda_getDefaultStream": runtime.default_stream,
        "_cuda_setStream": runtime.set_stream,
        "_cuda_synchronize": torch.accelerator.synchronize,
        "_cuda_get_sync_debug_mode": runtime.sync_debug_mode,
        "_cuda_set_sync_debug_mode": runtime.set_sync_debug_mode,
        "_cuda_emptyCache": _C._accelerator_emptyCache,
        "_cuda_memoryStats": _C._accelerator_getDeviceStats,
        "_cuda_resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "_cuda_resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
        "_cuda_getMemoryFraction": runtime.memory_fraction,
        "_cuda_setMemoryFraction": runtime.set_memory_fraction,
        "_accelerator_getMemoryInfo": runtime.cudart.cudaMemGetInfo,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_getArchFlags": lambda: "sm_80",
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_hasPrimaryContext": lambda index: True,
        "_cuda_isCurrentStreamCapturing": lambda: False,
        "_cuda_isHistoryEnabled": lambda: False,
        "_cuda_init": nothing,
        "_cuda_sleep": nothing,
        "_cuda_ipc_collect": nothing,
        "_cuda_clearCublasWorkspaces": nothing,
        "_host_emptyCache": nothing,
        "_set_cached_tensors_enabled": nothing,
        "_accelerator_emptyHostCache": nothing,
        "_broadcast": data_parallel.broadcast,
        "_broadcast_coalesced": data_parallel.broadcast_all,
        "_scatter": data_parallel.scatter,
        "_gather": data_parallel.gather,
    }
    # Dynamo tells them apart by identity.
    functions = {name: _own_function(name, function) for name, function in functions.items()}
    changes: dict[object, dict[str, object]] = {
        _C: {**functions, "_has_cuda": True, "_has_cudnn": False},
        torch.cuda: {
            "_initialized": True,
            "_cached_device_count": runtime.count,
            "_cudart": runtime.cudart,
            "_exchange_device": functions["_cuda_exchangeDevice"],
            "_maybe_exchange_device": functions["_cuda_maybeExchangeDevice"],
            "_get_device_properties": runtime.properties,
        },
        torch.cuda.graphs: {"_cuda_isCurrentStreamCapturing": lambda: False},
        torch.cuda.nvtx: {"_nvtx": runtime.nvtx},
        # Without these two libraries torch takes its plain paths, and here it need not warn.
        torch.backends.cudnn.m: {"is_acceptable": lambda tensor: False},  # type: ignore[attr-defined]
        torch.cuda.nccl: {"is_available": lambda tensors: False},
    }
    for owner, values in changes.items():
        for name, value in values.items():
            patch(owner, name, value, reason=_REASON, new=True)
    if not hasattr(_C, "_cuda_CUDAAllocator_AllocatorState"):  # inductor imports it by name
        patch(_C, "_cuda_CUDAAllocator_AllocatorState", object, reason=_REASON, new=True)
    _update_dynamo()


def hide_runtime(refuse: Callable[[], object]) -> None:
    """Have `torch.cuda` find no GPU, and call `refuse` where it would start CUDA."""
    reason = "its functions would reach another accelerator"
    patch(_C, "_cuda_getDeviceCount", lambda: 0, reason=reason)
    values = {"_initialized": False, "_cached_device_count": 0, "_lazy_init": refuse}
    for name, value in values.items():
        patch(torch.cuda, name, value, reason=reason)


def _own_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return never_compiled(call)


def _update_dynamo() -> None:
    """Dynamo copies some of those names as it is imported, which may have happened already."""
    module = sys.modules.get("torch._dynamo.device_interface")
    if module is None:
        return
    values = {
        "Stream": torch.cuda.Stream,
        "Event": torch.cuda.Event,
        "get_raw_stream": staticmethod(_C._cuda_getCurrentRawStream),
        "exchange_device": staticmethod(_C._cuda_exchangeDevice),
        "maybe_exchange_device": staticmethod(_C._cuda_maybeExchangeDevice),
    }
    for name, value in values.items():
        patch(module.CudaInterface, name, value, reason=_REASON)
    module.init_device_reg()


def set_default_generators(generators: tuple[torch.Generator, ...]) -> None:
    patch(torch.cuda, "default_generators", generators, reason=_REASON)


def around_setting_up_a_mesh(hook: Callable[[Callable[[], object]], object]) -> None:
    """Give `hook` the step in which a cuda mesh makes the default group and may select a GPU."""
    set_up: Any = DeviceMesh._setup_world_group_and_device

    def set_up_mesh(mesh: DeviceMesh) -> object:
        step = functools.partial(set_up, mesh)
        return hook(step) if mesh.device_type == "cuda" else step()

    patch(DeviceMesh, "_setup_world_group_and_device", set_up_mesh, reason=_REASON)


def around_writing_back(
    hook: Callable[[Callable[[], None], torch.Tensor], None], unsharding: ModuleType
) -> None:
    """Give `hook` the step that copies summoned parameters back, and the shard that it writes."""
    write = unsharding._writeback_to_local_shard

    def write_back(handle: Any, *args: object) -> None:
        hook(functools.partial(write, handle, *args), handle.flat_param._local_shard)

    reason = "it races with backward, harmfully only if it changes the shard"
    patch(unsharding, "_writeback_to_local_shard", write_back, reason=reason)


def divert_inductor(takes: Callable[[Sequence[torch.Tensor]], bool]) -> None:
    """Give `aot_eager` the graphs of the default backend whose tensors `takes` accepts."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    def compile_graph(self: object, graph: Any, inputs: Any, **options: Any) -> Any:
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        if takes([each for each in (*inputs, *values) if isinstance(each, torch.Tensor)]):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return inductor(self, graph, inputs, **options)

    patch(wrapper, "__call__", compile_graph, reason="inductor writes Triton kernels for cuda")


def reset_without_inductor(dynamo: ModuleType) -> None:
    """With a GPU, `reset` imports all of inductor to clear its CUDA graphs, which takes seconds."""
    reset, name = dynamo.reset, "torch._inductor.cudagraph_trees"
    no_graphs = ModuleType(name)
    vars(no_graphs)["reset_cudagraph_trees"] = lambda: None

    @functools.wraps(reset)
    def reset_dynamo() -> None:
        sys.modules.setdefault(name, no_graphs)
        try:
            reset()
        finally:
            if sys.modules[name] is no_graphs:
                del sys.modules[name]

    patch(dynamo, "reset", reset_dynamo, reason=_REASON)


# What looks into CUDA's own allocator or libraries.
_UNMODELLED = {
    "_cuda_memorySnapshot": "Memory snapshots",
    "_cuda_record_memory_history": "Memory snapshots",
    "_cuda_record_memory_history_legacy": "Memory snapshots",
    "_cuda_hostMemoryStats": "Statistics of pinned memory",
    "_cuda_cudaCachingAllocator_raw_alloc": "Raw allocations",
    "_cuda_customAllocator": "Custom allocators",
    "_cuda_getCurrentBlasHandle": "cuBLAS",
    "_cuda_getStreamFromExternal": "Another library's streams",
}


def refuse_what_needs_a_gpu(refusal: Callable[[str], Callable[..., Any]]) -> None:
    """`refusal` makes a function that says that a feature cannot run."""
    for name, feature in _UNMODELLED.items():
        patch(_C, name, refusal(feature), reason=_REASON, new=True)
    patch(torch.cuda.MemPool, "__new__", staticmethod(refusal("Memory pools")), reason=_REASON)
    patch(torch.cuda, "_get_pynvml_handler", refusal("NVML's queries"), reason=_REASON)
    sharing = refusal("Sharing a cuda tensor between processes")
    patch(torch.UntypedStorage, "_share_cuda_", sharing, reason=_REASON)
    kernels, graphs = refusal("CUDA C++"), refusal("CUDA graphs")
    patch(torch.cuda, "_compile_kernel", kernels, reason=_REASON)
    patch(torch.cuda.jiterator._JittedFunction, "__call__", kernels, reason=_REASON)
    patch(torch.cuda.CUDAGraph, "__new__", staticmethod(graphs), reason=_REASON)
    patch(torch.cuda.graphs, "_graph_pool_handle", graphs, reason=_REASON)
    if hasattr(torch.accelerator, "Graph"):
        patch(torch.accelerator.Graph, "__new__", staticmethod(graphs), reason=_REASON)


def refuse_cuda_extensions(cpp_extension: ModuleType, refuse: Callable[..., Any]) -> None:
    """Every build of CUDA sources asks for the toolkit's folder, and then for these flags."""
    patch(cpp_extension, "_join_cuda_home", refuse, reason=_REASON)
    patch(cpp_extension, "_get_cuda_arch_flags", refuse, reason=_REASON)
