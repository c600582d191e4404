"""The steps of `SyncBatchNorm`, which only CUDA has. Statistics are kept in float32 or wider."""

import torch
from torch import Tensor


def statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def merge_statistics(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each of `means` and `invstds` has a row for each rank."""
    counts = counts.to(means.dtype).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = torch.where(counts > 0, invstds.pow(-2) - eps, 0)
    squares = ((variances + (means - mean).square()) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (squares / total + eps).rsqrt()


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = _centered(input, mean) * _by_channel(scale, input)
    if bias is not None:
        output += _by_channel(bias, input)
    return output.to(input.dtype)


def sum_gradients(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    dims = _other_dims(input)
    total = _widened(grad).sum(dims)
    along_input = (_widened(grad) * _centered(input, mean)).sum(dims)
    dtype = total.dtype if weight is None else weight.dtype
    return (
        total if for_input else None,
        along_input if for_input else None,
        (along_input * invstd).to(dtype) if for_weight else None,
        total.to(dtype, copy=True) if for_bias else None,
    )


def input_gradient(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    along_input: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope = _by_channel(along_input * invstd.square() / count, input)
    projected = _widened(grad) - _by_channel(total / count, input) - _centered(input, mean) * slope
    scale = invstd if weight is None else invstd * weight
    return (projected * _by_channel(scale, input)).to(input.dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (input.dim() - 2))


def _centered(input: Tensor, mean: Tensor) -> Tensor:
    return _widened(input) - _by_channel(mean, input)
