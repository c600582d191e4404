"""Sees, as a model runs, what lets a right program differ from its reference."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from rankwise.numerics import internals

# Autograd's nodes for the ops whose derivative jumps, and for those that hide what they contain.
_KINKS = (
    *("Relu", "LeakyRelu", "Prelu", "Rrelu", "Threshold", "Hard", "Softshrink", "Clamp", "Abs"),
    *("Max", "Min", "Amax", "Amin", "AdaptiveMax"),
    *("CheckpointFunction", "torch::autograd::CopySlices"),
)


@functools.cache
def epsilon(dtype: torch.dtype) -> float:
    """The gap between 1 and the next number. Integers have none."""
    inexact = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(dtype).eps if inexact else 0.0


def least_precise(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max([torch.float64, *dtypes], key=epsilon)


def precision_of_call(module: nn.Module, inputs: Sequence[torch.Tensor]) -> torch.dtype:
    tensors = [*inputs, *(parameter for _, parameter in internals.own_parameters(module))]
    dtypes = [tensor.dtype for tensor in tensors]
    for kind in {tensor.device.type for tensor in tensors}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            dtypes.append(torch.get_autocast_dtype(kind))
        if kind == "cuda" and torch.float32 in dtypes and _uses_tf32(module):
            dtypes.append(torch.float16)  # TF32 has as many digits
    return least_precise(dtypes)


def random_state(device: torch.device) -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def count_kinks(outputs: Sequence[torch.Tensor]) -> int:
    """The ops at which a change in an activation's last digit can change a gradient by much."""
    nodes = [output.grad_fn for output in outputs]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
    return sum(node.name().startswith(_KINKS) for node in seen)


def has_kink(module: nn.Module) -> bool:
    """Whether one of torch's own modules makes such an op. Under `no_grad` there is no graph."""
    if getattr(module, "activation", None) is nn.functional.relu:
        return True
    kind = type(module)
    is_torchs = kind.__module__.startswith("torch.nn.")
    return is_torchs and kind.__name__.lower().startswith(tuple(map(str.lower, _KINKS)))


def _uses_tf32(module: nn.Module) -> bool:
    uses_cudnn = type(module).__name__.startswith("Conv") or isinstance(module, nn.RNNBase)
    backend = torch.backends.cudnn.conv if uses_cudnn else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(backend.fp32_precision == "tf32")
