"""Every private name of torch that parameter sharding uses."""

from collections.abc import Callable

import torch
from torch import nn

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


def will_accumulate(leaf: torch.autograd.graph.Node) -> bool:
    """Whether the running backward adds to the `.grad` of this node's parameter."""
    try:
        return torch._C._will_engine_execute_node(leaf)
    except RuntimeError:  # `torch.autograd.grad` will return the gradient instead
        return False


def in_backward() -> bool:
    """Whether autograd is running: the only sign that a forward is a checkpoint's second one."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward has succeeded. No public hook fires then."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(tensor: torch.Tensor) -> int:
    """How many times the tensor has been written in place."""
    return tensor._version


def set_version(tensor: torch.Tensor, value: int) -> None:
    """Hide a write that restored the tensor's values from autograd, which would refuse it."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))
