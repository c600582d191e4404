"""Attention, through the operators that CUDA would choose, computed by the CPU's fused kernel.

DTensor, context parallelism and selective checkpointing all know attention by those operators.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from rankwise.devices.virtual import internals

_HALVES = (torch.float16, torch.bfloat16)
_ROW_ALIGNMENT = 32  # of the memory-efficient kernel's log-sum-exp


def choose_and_run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got "
            f"{query.dtype}, {key.dtype} and {value.dtype}."
        )
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    if dropout_p == 0 and _fit_together(query, key, value):
        is_square = query.size(2) == key.size(2)
        suits_flash = query.dtype in _HALVES and mask is None and (is_square or not is_causal)
        if suits_flash and torch.backends.cuda.flash_sdp_enabled():
            return internals.flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
        suits_mask = mask is None or not (
            is_causal or mask.requires_grad or mask.dtype != query.dtype
        )
        is_enabled = torch.backends.cuda.mem_efficient_sdp_enabled()
        if suits_mask and query.dtype != torch.float64 and is_enabled:
            bias = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
            return internals.efficient_attention(
                query, key, value, bias, True, 0.0, is_causal, scale=scale
            )[0]
    if not (torch.backends.cuda.math_sdp_enabled() or _cuda_could_fuse(query, mask)):
        raise RuntimeError(
            "No available kernel. Aborting execution. SDPBackend.MATH is off, and no fused kernel "
            f"that is on takes a {query.dim()}-D query of {query.dtype} with this mask."
        )
    return internals.plain_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _cuda_could_fuse(query: Tensor, mask: Tensor | None) -> bool:
    """CUDA's fused kernels take more than the CPU's, such as dropout. In doubt, this says yes."""
    switches, is_half = torch.backends.cuda, query.dtype in _HALVES
    return query.dim() == 4 and bool(
        (switches.flash_sdp_enabled() and is_half and mask is None)
        or (switches.cudnn_sdp_enabled() and is_half)
        or (switches.mem_efficient_sdp_enabled() and query.dtype != torch.float64)
    )


def _fit_together(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.is_nested or not query.dim() == key.dim() == value.dim() == 4:
        return False
    same_heads = query.shape[:2] == key.shape[:2] and query.size(3) == key.size(3)
    return same_heads and key.shape == value.shape and query.numel() > 0 and key.numel() > 0


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    output, sums = _forward(query, key, value, None, dropout_p, is_causal, scale)
    state, unused = (query.new_empty(shape, dtype=torch.uint64) for shape in ([2], []))
    lengths = query.size(2), key.size(2)
    return output, sums.contiguous(), None, None, *lengths, state, unused, query.new_empty(0)


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    *rest: object,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    *_lengths, _dropout_p, is_causal, _seed, _offset = rest
    return _backward((grad, query, key, value, output), None, sums, bool(is_causal), scale)


def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    with_sums: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    output, sums = _forward(query, key, value, bias, dropout_p, is_causal, scale)
    sums = pad(sums, (0, -query.size(2) % _ROW_ALIGNMENT)).contiguous()
    seed, offset = (torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2))
    return output, sums, seed, offset


def efficient_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    sums: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if bias is not None and wanted[3]:
        raise NotImplementedError(_use_the_function("the gradient of its bias"))
    sums = sums[:, :, : query.size(2)]
    return *_backward((grad, query, key, value, output), bias, sums, is_causal, scale), None


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    if dropout_p:
        raise NotImplementedError(_use_the_function("dropout"))
    inputs = map(_with_dense_rows, (query, key, value))
    output, sums = internals.cpu_attention(*inputs, 0.0, is_causal, attn_mask=bias, scale=scale)
    return _heads_inside(output), sums


def _backward(
    tensors: Sequence[Tensor],
    bias: Tensor | None,
    sums: Tensor,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """`tensors` are the gradient, the query, key and value, and the output."""
    inputs = map(_with_dense_rows, tensors)
    return internals.cpu_attention_backward(
        *inputs, sums, 0.0, is_causal, attn_mask=bias, scale=scale
    )


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _heads_inside(tensor: Tensor) -> Tensor:
    """Lay it out as CUDA's kernels do: by batch, position and then head."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _use_the_function(feature: str) -> str:
    return (
        f"on virtual GPUs, a fused attention operator cannot compute {feature}. "
        "Call torch.nn.functional.scaled_dot_product_attention, which can."
    )
