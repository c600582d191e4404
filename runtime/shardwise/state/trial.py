"""Learn how an optimiser behaves, by stepping a like one on a toy parameter."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.state.convert import plain_copy


def like_optimizer(
    optimizer: Optimizer, settings: Mapping[str, Any], toy: nn.Parameter
) -> Optimizer:
    """Another of the same class, for `toy`, with the settings of one parameter group."""
    kind = type(optimizer)
    accepted = inspect.signature(kind).parameters
    arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    group = {k: plain_copy(v) for k, v in settings.items() if k not in ("params", "param_names")}
    return kind([group | {"params": [toy]}], **arguments)


def state_after_a_step(
    optimizer: Optimizer,
    settings: Mapping[str, Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Any]:
    """What the optimiser keeps for a parameter of this shape."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return {}
    failure = None
    for sparse in (False, True):
        toy = nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        try:
            toy.grad = torch.ones_like(toy).to_sparse(1) if sparse else torch.ones_like(toy)
            like = like_optimizer(optimizer, settings, toy)
            like.step()
        except Exception as error:
            failure = failure or error
        else:
            return dict(like.state[toy])
    raise TypeError(
        f"A {type(optimizer).__name__} cannot be built from its own settings and stepped without a "
        "closure, so the state that it keeps is unknown. Give every parameter one step first."
    ) from failure


def element_wise_state(
    optimizer: Optimizer, settings: Mapping[str, Any], dtype: torch.dtype, device: torch.device
) -> dict[str, torch.dtype]:
    """The dtype of each state that has a value for each element of its parameter."""
    shape = (2, 3)
    return {
        key: value.dtype
        for key, value in state_after_a_step(optimizer, settings, shape, dtype, device).items()
        if isinstance(value, torch.Tensor) and value.shape == shape
    }
