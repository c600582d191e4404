"""From sharded tensors to this rank's pieces and back, for the layers above, outside autograd.

Unlike `from_local` and `to_local`, these check nothing and always share memory.
"""

from typing import TypeVar

import torch

from shardwise.tensor import aliasing, torch_private
from shardwise.tensor.moves import move
from shardwise.tensor.placements import Shard
from shardwise.tensor.sharded_tensor import ShardedTensor
from shardwise.tensor.spec import Spec
from shardwise.tensor.wrapper import wrap

Sharded = TypeVar("Sharded", bound=ShardedTensor)

# What makes a Python object one ShardedTensor and not another, and a parameter.
_CONTENTS = ("_local", "_spec", "_writes", "_link", torch_private.PARAMETER_MARK)


def spec_of(tensor: ShardedTensor) -> Spec:
    return tensor._spec


def piece_of(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds, which for a plain tensor are all of them."""
    return aliasing.read(tensor) if isinstance(tensor, ShardedTensor) else tensor


def piece_under(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    """This rank's piece of a plain or sharded tensor, were it placed as `spec` says.

    It communicates if a sharded tensor is placed in another way.
    """
    if isinstance(tensor, ShardedTensor):
        if tensor._spec.grid.name == spec.grid.name:
            piece = aliasing.read(tensor)
            placed = tensor._spec.placements == spec.placements
            return piece if placed else move(piece, tensor._spec, spec.placements)
        tensor = whole_of(tensor)
    return move(tensor, spec.but(placements=spec.replicated), spec.placements)


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    """All the values of a plain or sharded tensor, as a plain one."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    return move(aliasing.read(tensor), tensor._spec, tensor._spec.replicated)


def joined(piece: torch.Tensor, spec: Spec) -> ShardedTensor:
    """The tensor that is shaped and placed as `spec` says, in the dtype and device of `piece`."""
    if (piece.dtype, piece.device) != (spec.dtype, spec.device):
        spec = spec.but(dtype=piece.dtype, device=piece.device)
    return wrap(ShardedTensor, piece, spec)


def alias(tensor: ShardedTensor, cls: type[Sharded]) -> Sharded:
    """An instance of `cls` that shares the tensor's values."""
    other = wrap(cls, tensor._local, tensor._spec)
    aliasing.become(other, tensor)
    return other


def is_first_holder(spec: Spec) -> bool:
    """Whether this rank is the first of those that hold the same part of the tensor."""
    return all(
        isinstance(placement, Shard) or axis.position == 0
        for axis, placement in zip(spec.grid.axes, spec.placements, strict=True)
    )


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Make each of two plain or sharded tensors what the other was, gradient included.

    Modules and optimisers hold a parameter by identity, and `.data` cannot change its class. Other
    attributes and hooks stay with the object, and a graph keeps the tensor that it recorded.
    """
    tensors = (first, second)
    contents = [{k: vars(t).pop(k) for k in _CONTENTS if k in vars(t)} for t in tensors]
    first.__class__, second.__class__ = type(second), type(first)
    torch_private.swap_implementations(first, second)
    vars(first).update(contents[1])
    vars(second).update(contents[0])
