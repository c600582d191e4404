"""Ops that combine the elements along some dimensions."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from shardwise.tensor.placements import Shard
from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Answer, Labels, Rewrite, Whole, each_dim, may_overflow, rule

aten = torch.ops.aten


@rule(aten.sum)
def total(call: Call) -> Labels:
    return Labels([each_dim(call["self"].dim())], [_kept(call)], linear=not may_overflow(call))


@rule(aten.mean)
def mean(call: Call) -> Labels:
    """Each rank divides by the whole count, since a mean of means is wrong for uneven pieces."""
    dims, dtype, keepdim = _reduced(call), call.result.dtype, bool(call.get("keepdim"))
    count = math.prod(call["self"].shape[dim] for dim in dims)
    wide = torch.promote_types(dtype, torch.float32)

    def share(piece: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return (piece.sum(dims, keepdim, dtype=wide) / count).to(dtype)

    kernel = share if _is_cut(call, dims) else None
    return Labels([each_dim(call["self"].dim())], [_kept(call)], linear=True, kernel=kernel)


@rule(
    aten.all, aten.any, aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin,
    aten.max.default, aten.max.dim, aten.min.default, aten.min.dim, aten.logsumexp, aten.prod,
)  # fmt: skip
def along_whole_dims(call: Call) -> Labels:
    names = each_dim(call["self"].dim(), *_reduced(call))
    return Labels([names], [_kept(call)] * len(call.results))


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(call: Call) -> Answer:
    op, dims, keepdim = call.op, _reduced(call), call["keepdim"]
    dtypes = [result.dtype for result in call.results if result is not None]

    def unless_empty(piece: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if piece.numel():
            return op(piece, *args, **kwargs)
        # Torch would warn of too few degrees of freedom.
        empties = [piece.real.sum(dims, keepdim).to(dtype) for dtype in dtypes]
        return empties[0] if len(empties) == 1 else tuple(empties)

    names = each_dim(call["self"].dim(), *dims)
    kernel = unless_empty if call["self"].numel() else None
    return Labels([names], [_kept(call)] * len(dtypes), kernel=kernel)


@rule(aten.linalg_vector_norm)
def norm(call: Call) -> Answer:
    """The usual norm is the root of a sum, so clipping gradients need not gather them."""
    dims, dtype, keepdim = _reduced(call), call.result.dtype, call["keepdim"]
    if call["ord"] != 2 or not _is_cut(call, dims) or call["self"].is_complex():
        return along_whole_dims.answer(call)
    wide = torch.promote_types(dtype, torch.float32)
    return Rewrite(lambda x, *_, **__: x.to(wide).square().sum(dims, keepdim).sqrt().to(dtype))


@rule(aten.cumsum, aten.cumprod, aten.logcumsumexp, aten.sort.default, aten.sort.stable, aten.topk)
def along_one_dim(call: Call) -> Labels:
    names = each_dim(call["self"].dim(), call["dim"])
    return Labels([names], [names] * len(call.results))


@rule(aten._local_scalar_dense, aten.equal, aten.allclose)
def to_python(call: Call) -> Whole:
    return Whole()


def _reduced(call: Call) -> list[int]:
    ndim, dims = call["self"].dim(), call.get("dim")
    if ndim == 0:
        return []
    if dims is None or (dims == [] and call.op.overloadpacket not in (aten.all, aten.any)):
        return list(range(ndim))
    return [dim % ndim for dim in ([dims] if isinstance(dims, int) else dims)]


def _kept(call: Call) -> list[Hashable]:
    names = each_dim(call["self"].dim(), *_reduced(call))
    return names if call.get("keepdim") else [name for name in names if name is not None]


def _is_cut(call: Call, dims: list[int]) -> bool:
    return any(Shard(dim) in call.specs[0].placements for dim in dims)
