"""From sharded tensors to this rank's pieces and back, for the layers above, outside autograd.

Unlike `from_local` and `to_local`, these check nothing and always share memory.
"""

import torch

from shardwise.tensor import aliasing
from shardwise.tensor.moves import move
from shardwise.tensor.placements import Shard, chunk_lengths
from shardwise.tensor.sharded_tensor import ShardedTensor
from shardwise.tensor.spec import Spec
from shardwise.tensor.wrapper import wrap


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
            return move(aliasing.read(tensor), tensor._spec, spec.placements)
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


def corner(spec: Spec) -> tuple[int, ...]:
    """Where this rank's piece starts in each dimension of the whole tensor."""
    offsets, shape = [0] * len(spec.shape), list(spec.shape)
    for axis, placement in zip(spec.grid.axes, spec.placements, strict=True):
        if isinstance(placement, Shard):
            lengths = chunk_lengths(shape[placement.dim], axis.size)
            offsets[placement.dim] += sum(lengths[: axis.position])
            shape[placement.dim] = lengths[axis.position]
    return tuple(offsets)


def is_first_holder(spec: Spec) -> bool:
    """Whether this rank is the first of those that hold the same part of the tensor."""
    return all(
        isinstance(placement, Shard) or axis.position == 0
        for axis, placement in zip(spec.grid.axes, spec.placements, strict=True)
    )
