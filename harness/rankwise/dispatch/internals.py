"""The private names of torch that interception relies on, each with its reason.

They are looked up on import, so a torch that lacks one is refused before a test starts.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.distributed import distributed_c10d

from rankwise.patching import patch

_F = TypeVar("_F", bound=Callable[..., Any])

_C: Any = torch._C  # its stubs lack most of these names

Overload = torch._ops.OpOverload
Keys = torch.DispatchKeySet

# What `Work.get_future()` and `then` return. The public `torch.futures.Future` is a subclass.
Future: Any = _C.Future

# There is no public way to name a dispatch key, or to build a set of them.
META = _C.DispatchKey.Meta
CUDA = _C.DispatchKey.CUDA
SPARSE_CUDA = _C.DispatchKey.SparseCUDA
BELOW_BACKEND_SELECT: Keys = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
CPU_KEYS: Keys = _C.DispatchKeySet(_C.DispatchKey.CPU)
SPARSE_CPU_KEYS: Keys = _C.DispatchKeySet(_C.DispatchKey.SparseCPU)
SPARE_DEVICE = _C.DispatchKey.PrivateUse1
SPARSE_SPARE_DEVICE = _C.DispatchKey.SparsePrivateUse1

# The id of the backward pass that this thread is in, or `NO_BACKWARD`.
current_backward: Callable[[], int] = _C._current_graph_task_id
NO_BACKWARD = -1

_frames = _C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(
    _frames._FrameAction.SKIP, _frames._FrameAction.SKIP
)


def untraced(function: _F) -> _F:
    """Keep torch.compile out of a function and all that it calls.

    `torch.compiler.disable` does the same with a wrapper, which doubles the cost of observing.
    """
    _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    # This keeps it from being inlined into a compiled caller.
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Queue a callback. They run in order, and one may add another. DDP waits in one."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def operator_names(namespace: str) -> list[str]:
    """List a namespace's operators. `torch.ops` lists only those that have been used."""
    prefix = f"{namespace}::"
    names: list[str] = _C._dispatch_get_all_op_names()
    return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def parameters_of(overload: Overload) -> dict[str, str]:
    """Return the type of each of an operator's parameters, by name and in order."""
    return {argument.name: str(argument.type) for argument in overload._schema.arguments}


def results_of(overload: Overload) -> list[str]:
    """Return the type of each of an operator's results."""
    return [str(result.type) for result in overload._schema.returns]


def redispatcher(overload: Overload) -> Callable[..., Any]:
    """Return `overload.redispatch`, less a Python frame for each call."""
    redispatch: Callable[..., Any] = overload._handle.redispatch_boxed
    return redispatch


def reduce_op_in(box: Any) -> int:
    """Return `box.op()`, which first fails to find an attribute of that name, at a great cost."""
    number: int = box._get_method("op")()
    return number


def boxed(work: object) -> object:
    """Return a work as an operator returns it. For none, that is an empty box."""
    return _C._distributed_c10d.Work.boxed(work)


def group_maker() -> Callable[..., Any]:
    """Return the function in which `init_process_group`, `new_group` and meshes make groups."""
    return distributed_c10d._new_process_group_helper


def replace_group_maker(make: Callable[..., Any]) -> None:
    patch(distributed_c10d, "_new_process_group_helper", make, reason="it makes every group")
