"""Turn a parameter, or a tensor shaped like it, into a checkpoint's value and back."""

import torch
import torch.distributed as dist

from shardwise.state.entries import local_part
from shardwise.state.layout import Box, Layout, layout_of
from shardwise.state.piece import Piece, held


def to_piece(
    values: torch.Tensor | None,
    owner: torch.Tensor,
    dtype: torch.dtype,
    group: dist.ProcessGroup | None,
) -> torch.Tensor:
    """A copy of `values`, which are sharded as `owner` is. None gives a blank."""
    layout = layout_of(owner)
    if layout is None and dist.is_initialized():
        layout = Layout.replicated(owner.shape, group)
    shape = tuple(owner.shape) if layout is None else layout.shape
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    box = Box((0,) * len(shape), shape) if layout is None else layout.box
    if values is not None and box is not None:
        dense = values.detach().to_dense().reshape(box.sizes)
        values = dense.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    else:
        values = None
    return Piece(shape, dtype, box, values, writes=layout is None or layout.is_source)


def from_piece(key: str, value: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """This rank's values, shaped like `owner`, from a piece or from a whole tensor."""
    if not isinstance(value, Piece):
        return local_part(value, owner)
    layout = layout_of(owner)
    box, values = held(value)
    if box != (Box((0,) * owner.dim(), tuple(owner.shape)) if layout is None else layout.box):
        raise ValueError(
            f"{key} holds another rank's shard, or one of a model sharded in another way. Call "
            "sharded_state_dict on this model, and load the checkpoint into that."
        )
    if values is None:
        return torch.zeros(owner.shape, dtype=value.dtype, device="cpu")
    return values.reshape(owner.shape)
