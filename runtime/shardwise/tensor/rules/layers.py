"""The layers and losses of a transformer, forward and backward."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Answer, Labels, Rewrite, Whole, broadcast, each_dim, rule

aten = torch.ops.aten

_NO_REDUCTION, _MEAN = 0, 1


@rule(
    aten._softmax, aten._safe_softmax, aten._log_softmax,
    aten._softmax_backward_data, aten._log_softmax_backward_data,
)  # fmt: skip
def softmax(call: Call) -> Labels:
    names = each_dim(call.result.dim(), call["dim"])
    return Labels([names] * len(call.operands), [names])


@rule(aten.tril, aten.triu)
def triangle(call: Call) -> Labels:
    names = each_dim(call.result.dim(), -2, -1)
    return Labels([names], [names], linear=True)


@rule(aten.native_layer_norm, aten.native_layer_norm_backward)
def layer_norm(call: Call) -> Labels:
    features = [None] * len(call["normalized_shape"])
    rows = [*range(call["input"].dim() - len(features)), *features]
    operands = [features if name in ("weight", "bias") else rows for name in call.names]
    is_backward = "grad_out" in call.names
    return Labels(operands, [rows, features, features] if is_backward else [rows] * 3)


@rule(
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
def attention(call: Call) -> Answer:
    """Batches and heads are independent."""
    if call["dropout_p"]:
        return None
    op, is_backward = call.op, "grad_out" in call.names
    heads: list[Hashable] = ["batch", "head", None, None]
    scores = (*call["query"].shape[:3], call["key"].shape[2])
    operands = [
        broadcast(operand.shape, scores, heads) if name == "attn_mask" else heads[: operand.dim()]
        for operand, name in zip(call.operands, call.names, strict=True)
    ]

    def unless_empty(*args: Any, **kwargs: Any) -> Any:
        if args[0].numel():
            return op(*args, **kwargs)
        # The kernel divides by the number of heads, which would kill a rank that has none.
        if is_backward:
            return tuple(torch.zeros_like(piece) for piece in args[1:4])
        wide = torch.promote_types(args[0].dtype, torch.float32)
        return torch.zeros_like(args[0]), args[0].new_zeros(args[0].shape[:3], dtype=wide)

    return Labels(operands, [heads] * 3 if is_backward else [heads, heads[:3]], kernel=unless_empty)


@rule(aten.embedding)
def embedding(call: Call) -> Labels:
    ids = each_dim(call["indices"].dim())
    op = call.op

    def unless_empty(weight: torch.Tensor, indices: torch.Tensor, *args: Any) -> Any:
        if weight.shape[1]:
            return op(weight, indices, *args)
        # For a bad id, the kernel would raise another class of error than on the other ranks.
        return weight.new_empty((*indices.shape, 0))

    kernel = unless_empty if call["weight"].numel() else None
    return Labels([[None, "column"], ids], [[*ids, "column"]], kernel=kernel, checked=(1,))


@rule(aten.embedding_dense_backward)
def embedding_backward(call: Call) -> Labels:
    ndim = call["indices"].dim()
    ids = [None] * ndim if call["scale_grad_by_freq"] else each_dim(ndim)
    return Labels([[*ids, "column"], ids], [[None, "column"]])


@rule(aten.mse_loss)
def squared_error(call: Call) -> Rewrite:
    def loss(guess: torch.Tensor, target: torch.Tensor, reduction: int = _MEAN) -> torch.Tensor:
        squares = _difference(guess, target).square()
        if reduction == _NO_REDUCTION:
            return squares
        return squares.mean() if reduction == _MEAN else squares.sum()

    return Rewrite(loss)


@rule(aten.mse_loss_backward)
def squared_error_backward(call: Call) -> Rewrite:
    count = math.prod(call["self"].shape) if call["reduction"] == _MEAN else 1
    scale = 2 / max(count, 1)
    return Rewrite(lambda grad, guess, target, _: _difference(guess, target) * scale * grad)


def _difference(guess: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    dtype = torch.result_type(guess, target)
    return guess.to(dtype) - target.to(dtype)


@rule(aten.nll_loss_forward, aten.nll_loss_backward)
def class_loss(call: Call) -> Whole:
    """Its mean is over the targets that are not ignored, which no one rank can count."""
    return Whole()
