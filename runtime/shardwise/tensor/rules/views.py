"""Ops that rearrange elements: views, their gradients, and joining tensors."""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import torch

from shardwise.tensor import aliasing, torch_private
from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Labels, Rewrite, broadcast, each_dim, rule
from shardwise.tensor.wrapper import Wrapper

aten = torch.ops.aten


@rule(aten.detach, aten.alias)
def same(call: Call) -> Labels:
    names = each_dim(call.result.dim())
    return Labels([names], [names], linear=True)


@rule(aten.t, aten.transpose.int, aten.permute)
def permute(call: Call) -> Labels:
    ndim = call.result.dim()
    order = list(range(ndim))
    if call.op == aten.permute.default:
        order = [dim % ndim for dim in call["dims"]]
    elif ndim > 1:
        a, b = (0, 1) if call.op == aten.t.default else (call["dim0"], call["dim1"])
        order[a], order[b] = order[b], order[a]
    return Labels([each_dim(ndim)], [order], linear=True)


@rule(
    aten.view.default, aten._unsafe_view, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims
)
def reshape(call: Call) -> Labels:
    """Two dimensions can be cut together if each starts after the same number of blocks."""
    old, new = _starts(call["self"].shape), _starts(call.result.shape)
    shared = set(old) & set(new) if call.result.numel() else set()
    old, new = ([name if name in shared else None for name in names] for names in (old, new))
    # Squeezing a piece would also drop a dimension of which this rank happens to hold one index.
    kernel = _view if call.op.is_view else torch.reshape
    return Labels([old], [new], linear=True, shape_argument=1, kernel=kernel)


def _view(piece: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return piece.view(shape)


def _starts(shape: Sequence[int]) -> list[Hashable]:
    """Name each dimension by the product of those before it. Those of length 1 go by turn too."""
    names: list[Hashable] = []
    turn = 0
    for blocks, length in zip(itertools.accumulate([1, *shape], operator.mul), shape, strict=False):
        turn = turn + 1 if length == 1 else 0
        names.append((blocks, turn))
    return names


@rule(aten.unsqueeze)
def unsqueeze(call: Call) -> Labels:
    names = each_dim(call.result.dim(), call["dim"])
    return Labels([[name for name in names if name is not None]], [names], linear=True)


@rule(aten.expand)
def expand(call: Call) -> Labels:
    names = each_dim(call.result.dim())
    before = broadcast(call["self"].shape, call.result.shape, names)
    return Labels([before], [names], linear=True, shape_argument=1)


@rule(aten.slice.Tensor, aten.slice_backward)
def slice_(call: Call) -> Labels:
    before, after = call.operands[0], call.result
    names = each_dim(after.dim(), *([] if before.shape == after.shape else [call["dim"]]))
    return Labels([names], [names], linear=True, shape_argument=None if call.op.is_view else 1)


@rule(aten.split.Tensor, aten.split_with_sizes)
def split(call: Call) -> Labels:
    names = each_dim(call["self"].dim(), call["dim"])
    return Labels([names], [names] * len(call.results), linear=True)


@rule(aten.select.int, aten.unbind.int)
def select(call: Call) -> Labels:
    names = each_dim(call["self"].dim(), call["dim"])
    rest = [name for name in names if name is not None]
    return Labels([names], [rest] * len(call.results), linear=True)


@rule(aten.select_backward, aten.stack)
def add_dim(call: Call) -> Labels:
    names = each_dim(call.result.dim(), call["dim"])
    rest = [name for name in names if name is not None]
    sized = 1 if call.op == aten.select_backward.default else None
    return Labels([rest] * len(call.operands), [names], linear=True, shape_argument=sized)


@rule(aten.cat)
def cat(call: Call) -> Labels:
    names = each_dim(call.result.dim(), call["dim"])
    # Torch lets a tensor of shape (0,) join tensors of any shape.
    operands = [names if part.dim() == len(names) else [None] for part in call.operands]
    return Labels(operands, [names], linear=True)


@rule(aten._conj, aten._neg_view)
def lazy_sign(call: Call) -> Labels:
    """Torch only marks these views, and ops on pieces run below the layer that reads the mark."""
    names = each_dim(call.result.dim())
    flip = torch.conj_physical if call.op == aten._conj.default else torch.neg
    return Labels([names], [names], linear=True, kernel=aten.alias.default, flip=flip)


@rule(aten.as_strided)
def as_strided(call: Call) -> Labels:
    """Strides count in the whole tensor's memory, so the view is of a copy that is laid out so."""
    spec, view = call.specs[0], call.result
    start = int(view.storage_offset()) - spec.offset
    last = start + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    dense = zip(spec.shape, spec.stride, spec.dense_stride(spec.shape), strict=True)
    has_gaps = any(n > 1 and step != dense_step for n, step, dense_step in dense)
    if view.numel() and (has_gaps or start < 0 or last >= call["self"].numel()):
        raise NotImplementedError(
            "as_strided may reach memory outside this ShardedTensor, which is a part of another. "
            "Call it on the base, or on a clone()."
        )
    shape, stride = view.shape, view.stride()
    return Labels(
        [[None] * len(spec.shape)],
        [[None] * view.dim()],
        kernel=lambda whole, *_, **__: whole.as_strided(shape, stride, max(start, 0)),
        flip=aliasing.unchanged,
        warns=True,
    )


@rule()
def any_view(call: Call) -> Labels:
    """A view that has no rule of its own is taken of the whole tensor."""
    outputs = [[None] * result.dim() for result in call.results if result is not None]
    return Labels([[None] * call.operands[0].dim()], outputs, warns=True)


@rule(aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.as_strided_, aten.detach_)
def view_in_place(call: Call) -> Rewrite:
    take_view = getattr(aten, call.op.overloadpacket.__name__.removesuffix("_"))

    def turn_into_view(tensor: Wrapper, *args: Any, **kwargs: Any) -> Wrapper:
        view = take_view(tensor, *args, **kwargs)
        aliasing.become(tensor, view)
        torch_private.restride(tensor, view._spec.shape, view._spec.stride, view._spec.offset)
        return tensor

    return Rewrite(turn_into_view)


@rule()
def resizes(call: Call) -> NoReturn:
    raise NotImplementedError(
        f"{call.op} changes a tensor's memory, and a ShardedTensor's is spread over the ranks. "
        "Make a new tensor instead."
    )
