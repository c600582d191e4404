"""Turn a parameter, or a tensor like it, into a checkpoint's value and back."""

import copy
from typing import Any

import torch

from shardwise import comm
from shardwise.state import parts
from shardwise.state.piece import Piece, held
from shardwise.tensor import pieces


def to_piece(
    tensor: torch.Tensor | None,
    owner: torch.Tensor,
    dtype: torch.dtype,
    team: comm.Team,
    *,
    copy: bool = True,
) -> torch.Tensor:
    """This rank's values of a tensor like `owner`, on the CPU. None gives a blank."""
    part = parts.part_of(owner, team)
    if 0 in part.shape:
        return torch.empty(part.shape, dtype=dtype, device="cpu")
    values = None if tensor is None else parts.values_of(tensor, owner)
    if values is not None and part.box is not None:
        dense = values.to_dense().reshape(part.box.sizes)
        values = dense.to("cpu", dtype, copy=copy).contiguous()
    else:
        values = None
    return Piece(part.shape, dtype, part.box, values, writes=part.is_source)


def from_piece(key: str, value: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """A tensor like `owner`, from a piece or from a whole tensor."""
    if not isinstance(value, Piece):
        return parts.cut(value, owner)
    box, values = held(value)
    if box != parts.part_of(owner, comm.Team(())).box:
        raise ValueError(
            f"{key} holds another rank's shard, or one of a model sharded in another way. Call "
            "sharded_state_dict on this model, and load the checkpoint into that."
        )
    if values is None:
        values = torch.zeros(box.sizes if box else 0, dtype=value.dtype, device="cpu")
    return parts.like(owner, values)


def plain_copy(value: Any) -> Any:
    """A deep copy whose tensors are whole, plain and on the CPU. Sharded ones are gathered."""
    if isinstance(value, torch.Tensor):
        return pieces.whole_of(value.detach()).to("cpu", copy=True)
    if type(value) in (list, tuple):
        return type(value)(map(plain_copy, value))
    if type(value) is dict:
        return {key: plain_copy(item) for key, item in value.items()}
    return copy.deepcopy(value)
