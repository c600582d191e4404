"""Reads what ranks must agree on off a tensor."""

import torch

from rankwise.verdict.memory import Outline

Traits = tuple[torch.dtype, torch.Size, tuple[int, ...] | None, torch.device]


def traits_of(tensor: torch.Tensor) -> Traits:
    """An outline in torch's own terms, which is quick to make and to look up."""
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.dtype, tensor.shape, strides, tensor.device


def outline_of(traits: Traits) -> Outline:
    dtype, shape, strides, device = traits
    return Outline(str(dtype).removeprefix("torch."), tuple(shape), strides, device.type)
