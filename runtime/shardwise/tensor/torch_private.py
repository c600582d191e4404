"""The private names of torch that sharded tensors use, each with its reason."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import is_fake
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., Any])

# The types of what `torch.ops` holds have no public names.
Op = torch._ops.OpOverload
Overloads = torch._ops.OpOverloadPacket

# The only way to make a tensor that has a shape and no memory.
make_wrapper = torch.Tensor._make_wrapper_subclass
# Without it, every method pays for a `__torch_function__` that does nothing.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# The attribute that makes an instance of a tensor subclass count as an `nn.Parameter`.
PARAMETER_MARK = "_is_param"
# Planning runs ops on meta tensors, which torch.compile must not record.
untraced = _disable_current_modes
# Torch asks this op before it lets a tensor's `.data` be set.
SHALLOW_COPY_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default


def schema(op: Op) -> torch.FunctionSchema:
    """The names of an op's arguments, and which of them it writes to."""
    return op._schema


def bare(op: Op) -> Callable[..., Any]:
    """The op without its Python frame, which is a tenth of a small op's time."""
    return op._op


def decomposition(op: Op) -> Callable[..., Any] | None:
    """Torch's own definition of an op by others, which inference mode leaves to the subclass."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def intercept(ops: Iterable[Op], kernel: Callable[..., Any]) -> torch.library.Library:
    """Call `kernel(proceed, *args)` for these ops, for as long as the result is kept.

    The key comes before autograd's, where torch decomposes them. Only subclasses and dispatch
    modes have it, so plain tensors pay nothing.
    """
    key = "PythonTLSSnapshot"
    library = torch.library.Library("aten", "IMPL")

    def run(original: Any, keys: torch.DispatchKeySet, *args: Any) -> Any:
        return kernel(functools.partial(original.call_boxed, keys), *args)

    for op in ops:
        original = torch.library.get_kernel(op, key)
        library.impl(op, functools.partial(not_compiled(run), original), key, with_keyset=True)
    return library


@contextlib.contextmanager
def lazy_marks_honoured() -> Iterator[None]:
    """Torch only marks `conj()` and its like, and `__torch_dispatch__` turns off what reads marks.

    A kernel that makes such a tensor itself, as `pinv` does, would then compute with wrong values.
    """
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.Conjugate, keys.Negative, keys.ZeroTensor):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether this is one of torch.compile's stand-ins, which hold no values."""
    return type(tensor) is not torch.Tensor and is_fake(tensor)


def version(tensor: torch.Tensor) -> int:
    """Autograd's count of writes: the only trace of one that compiled code made."""
    return 0 if tensor.is_inference() else tensor._version


def in_backward() -> bool:
    """Whether autograd is running: the only sign that a forward is a checkpoint's second one."""
    return torch._C._current_graph_task_id() != -1


def mark_as_alias(view: torch.Tensor, base: torch.Tensor) -> None:
    """Share the wrappers' empty storage, by which torch tells that two tensors overlap."""
    torch._functionalize_unsafe_set(view, base)


def restride(
    wrapper: torch.Tensor, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> None:
    """Change a wrapper's own shape, without the op coming back to `__torch_dispatch__`."""
    with no_dispatch():
        wrapper.as_strided_(shape, stride, offset)


def group_named(name: str) -> dist.ProcessGroup:
    """A compiled graph can hold a group's name, but not the group."""
    return dist.distributed_c10d._resolve_process_group(dist.distributed_c10d.GroupName(name))


def leave_graph() -> None:
    """If Dynamo is tracing the caller, have it run uncompiled instead."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


def not_compiled(function: Function) -> Function:
    """Keep Dynamo out of a function and its callees, should a graph break leave them to it.

    `torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def swap_implementations(first: torch.Tensor, second: torch.Tensor) -> None:
    """`torch.utils.swap_tensors` also swaps attributes, and refuses a tensor that a graph holds."""
    torch._C._swap_tensor_impl(first, second)
    for tensor in (first, second):
        # Assigning the hooks registers them with the tensor's new implementation.
        if tensor._backward_hooks is not None:
            tensor._backward_hooks = tensor._backward_hooks
        if tensor._post_accumulate_grad_hooks is not None:
            tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
