"""The private names of torch that parameter sharding uses, beyond those of sharded tensors."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

# What an optimiser's `zero_grad(set_to_none=False)` calls.
FOREACH_ZERO = torch._foreach_zero_
# Within this block, torch's functions do not call a subclass's `__torch_function__`.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def parameter_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own parameters. `setattr` refuses a tensor that has a gradient function."""
    return module._parameters  # type: ignore[return-value]


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's children. `named_children` is too slow to call before every forward."""
    return module._modules


def intercept_conversion(module: nn.Module, conversion: Callable[..., nn.Module]) -> None:
    """Have `to`, `to_empty` and their like call this on the module. Torch has no hook there."""
    vars(module)["_apply"] = conversion


def convert(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Do what an intercepted conversion would have."""
    type(module)._apply(module, *args, **kwargs)


def in_transform() -> bool:
    """Whether a transform of `torch.func`, such as `grad` or `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> contextlib.AbstractContextManager[object]:
    """A block whose tensors the running transforms take for constants."""
    return temporarily_clear_interpreter_stack() if in_transform() else contextlib.nullcontext()


def will_accumulate(leaf: torch.autograd.graph.Node) -> bool:
    """Whether the running backward adds to the `.grad` of this node's parameter."""
    try:
        return torch._C._will_engine_execute_node(leaf)
    except RuntimeError:  # `torch.autograd.grad` will return the gradient instead
        return False


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward has succeeded. No public hook fires then."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(tensor: torch.Tensor) -> int:
    """How many times the tensor has been written in place."""
    return tensor._version


def set_version(tensor: torch.Tensor, value: int) -> None:
    """Hide a write that restored the tensor's values from autograd, which would refuse it."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))
