"""The private names of torch and shardwise that this package needs, each with its reason."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _python_dispatch

_C: Any = torch._C

# A name for a mesh, its sizes, and this rank's coordinates in it.
Position = tuple[str, list[int], list[int]]

# The attributes under which FSDP1, checkpoint_wrapper and torch.compile keep the user's module.
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")

# The methods in which a pipeline stage runs its module on made-up inputs, to learn their shapes.
_SHAPE_PROBES = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")

_CALLS_A_MODULE = nn.Module._wrapped_call_impl.__code__
_FSDP_GROUP = "/_fsdp_param_group.py"
_FSDP_CALLS = ("unshard", "post_backward")


def children(module: nn.Module) -> dict[str, nn.Module]:
    """`named_children` leaves out the second name of a module that has two."""
    return {name: child for name, child in module._modules.items() if child is not None}


def own_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """`named_parameters(recurse=False)` costs twenty times as much, and hooks ask at every call."""
    return [(name, each) for name, each in module._parameters.items() if each is not None]


def is_wrapped(parent: nn.Module, attribute: str) -> bool:
    """Whether `parent` only wraps this child, which adds a name that the user did not write."""
    if isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return attribute == "module"
    return attribute in _WRAPPED


def is_compiled(module: nn.Module) -> bool:
    """Neither `torch.compile(module)` nor `module.compile()` leaves a public mark."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def compiler_off() -> AbstractContextManager[Any]:
    """Compiled code skips hooks that were added later. Importing Dynamo takes a second, though."""
    if "torch._dynamo" in sys.modules:
        eager: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return eager
    return nullcontext()


def in_backward() -> bool:
    """A forward that runs now is activation checkpointing's second run."""
    return bool(_C._current_graph_task_id() != -1)


def probing_shapes() -> bool:
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in _SHAPE_PROBES and "pipelining" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


def running_modules(stack: Sequence[FrameType]) -> list[nn.Module]:
    """The modules whose calls are on a stack, outermost first. The stack is innermost first.

    FSDP2 communicates for a module outside its call too: in backward, and ahead of it. Before
    Python 3.13, reading a frame's locals keeps them alive until it ends, so only frames that hold
    nothing for longer by that are read.
    """
    modules = []
    for frame in stack:
        code = frame.f_code
        if code is _CALLS_A_MODULE:
            modules.append(frame.f_locals["self"])
        elif not modules and code.co_name in _FSDP_CALLS and code.co_filename.endswith(_FSDP_GROUP):
            modules.append(frame.f_locals["self"].modules[0])
    return modules[::-1]


def is_generated(frame: FrameType) -> bool:
    """Inductor's files are named after their contents, which may differ between ranks."""
    return bool(frame.f_globals.get("__name__", "").startswith("torch._inductor."))


def replica_groups(tensor: Any) -> list[dist.ProcessGroup]:
    """The group of each dimension of its mesh along which a distributed tensor is replicated."""
    dims = [dim for dim, each in enumerate(tensor.placements) if type(each).__name__ == "Replicate"]
    if not hasattr(tensor, "device_mesh"):
        return [tensor._spec.grid.axes[dim].group for dim in dims]
    if tensor.device_mesh.get_coordinate() is None:
        return []
    return [tensor.device_mesh.get_group(dim) for dim in dims]


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """Selective checkpointing numbers the ops of a forward, and counters would count ours."""
    if _C._len_torch_dispatch_stack():
        modes_off: AbstractContextManager[Any] = _python_dispatch._disable_current_modes()
        return modes_off
    return nullcontext()


@contextmanager
def plain_cpu_arithmetic() -> Iterator[None]:
    """Set aside the test's default device, autocast and dispatch modes."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(outside_dispatch_modes())
        stack.enter_context(_C.DisableTorchFunction())
        yield


def is_transformed(tensor: torch.Tensor) -> bool:
    """A tensor inside `vmap` or `torch.func.grad` cannot be used outside it."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor))


class Meshes:
    """Remembers meshes, as asking one for its ranks takes longer than copying a parameter."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Position | None]] = {}

    def of(self, tensor: Any) -> Position | None:
        """None if this rank is not in the distributed tensor's mesh."""
        if not hasattr(tensor, "device_mesh"):
            grid = tensor._spec.grid  # a ShardedTensor shows its placements, but not its mesh
            return grid.name, [a.size for a in grid.axes], [a.position for a in grid.axes]
        mesh = tensor.device_mesh
        if id(mesh) not in self._known:
            ranks, here = mesh.mesh, mesh.get_coordinate()
            found = None if here is None else (str(ranks.tolist()), list(ranks.shape), list(here))
            self._known[id(mesh)] = mesh, found
        return self._known[id(mesh)][1]
