"""Pinned memory, as a label on a CPU storage.

FSDP's offload, DDP's search for unused parameters and DataLoader pin memory for any accelerator,
and torch gives a device written in Python no way to supply the allocator.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from rankwise.devices.sim import internals
from rankwise.devices.sim.internals import Kernel


def cpu_kernels() -> Iterator[tuple[str, str, Kernel]]:
    """(operator, dispatch key, kernel). `empty` is left alone, as nearly every call uses it."""
    original = torch.library.get_kernel("aten::empty_strided", "CPU")
    yield "empty_strided", "CPU", functools.partial(_empty_strided, original)
    yield "_pin_memory", "CPU", _pin
    yield "is_pinned", "CPU", _is_pinned


def _empty_strided(original: Any, *args: Any, pin_memory: bool = False, **options: Any) -> Any:
    with internals.without_torch_function():
        tensor = original.call_boxed(internals.CPU_KEYS, *args, **options)
        if pin_memory:
            tensor.untyped_storage()._sim_pinned = True
    return tensor


def _pin(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), pin_memory=True).copy_(tensor)


def _is_pinned(tensor: torch.Tensor, device: object = None) -> bool:
    return hasattr(tensor.untyped_storage(), "_sim_pinned")
