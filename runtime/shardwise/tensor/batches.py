"""Plain tensors that meet the parameters of a data-parallel model.

A plain operand counts as replicated, and elsewhere that is taken on trust. But these ranks each
have a batch of their own, so here it is checked.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise import comm
from shardwise.tensor import aliasing, torch_private
from shardwise.tensor.grid import Grid
from shardwise.tensor.moves import move
from shardwise.tensor.torch_private import Op
from shardwise.tensor.wrapper import Wrapper

aten = torch.ops.aten

_SUMS = (aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor)
_SUMS_IN_PLACE = (aten.add_.Tensor, aten.sub_.Tensor)


def adds_penalty(op: Op, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether this is `loss + penalty`: a rank's own plain tensor, and a number that all share."""
    if op not in _SUMS and (op not in _SUMS_IN_PLACE or isinstance(tensors[0], Wrapper)):
        return False
    return all(tensor.dim() == 0 for tensor in tensors if isinstance(tensor, Wrapper))


def add_penalty(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result is the rank's own too, and so is plain."""
    plain = [
        move(aliasing.read(arg), arg._spec, arg._spec.replicated)
        if isinstance(arg, Wrapper)
        else arg
        for arg in args
    ]
    return op(*plain, **kwargs)


def require_replicated(op: Op, tensors: Sequence[torch.Tensor], grid: Grid) -> None:
    """Raise on every rank unless the op's plain operands are the same on all."""
    plain = [tensor for tensor in tensors if not isinstance(tensor, Wrapper)]
    if not (torch.is_grad_enabled() or torch_private.in_backward()):
        # An optimiser's step count or learning rate, which is not worth a collective each time.
        plain = [tensor for tensor in plain if tensor.dim()]
    if not plain or any(tensor.is_meta or torch_private.is_traced(tensor) for tensor in plain):
        return
    with torch_private.lazy_marks_honoured():
        digest = hash(tuple(map(comm.checksum, plain))) % (1 << 62)
    least, most = comm.Team(grid.axes).bounds(digest)
    if least != most:
        raise ValueError(
            f"{op} got a sharded parameter, or a value computed from one, and a plain tensor that "
            "differs between ranks, such as their batches. Use the parameter inside the forward of "
            "a sharded module, or use its full_tensor(), whose gradient is averaged over the ranks."
        )
