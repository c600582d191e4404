"""Clip gradients by their norm over all ranks."""

import functools

import torch
from torch import nn

from shardwise import comm
from shardwise.params.unit import reducers
from shardwise.state import on_the_modules_gpu, parts, team_of


@torch.no_grad()
@on_the_modules_gpu
def clip_grad_norm_(module: nn.Module, max_norm: float) -> torch.Tensor:
    """Scale the gradients so that their 2-norm is at most `max_norm`, and return the norm before.

    The norm is that of the unsharded model's gradient. Every rank must call this.
    """
    team = team_of(module)
    with team.all_or_none():
        max_norm = float(max_norm)
        if not max_norm >= 0:
            raise ValueError(f"max_norm={max_norm} is not a norm. Pass a number from 0 up.")
    for reducer in reducers(module):
        reducer.settle()

    norms: dict[comm.Team, list[torch.Tensor]] = {}
    for parameter in module.parameters():
        counted = norms.setdefault(parts.holders(parameter) or team, [])
        if parameter.grad is not None:
            values = parts.values_of(parameter.grad, parameter)
            if parts.part_of(parameter, team).is_source:
                counted.append(_norm(values))
    total = sum(_sum_of_squares(counted, holders) for holders, counted in norms.items()) ** 0.5

    grads = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    # The small term is that of torch.nn.utils.clip_grad_norm_. A NaN spreads, as it does there.
    scale = max_norm / (total + 1e-6)
    if not scale >= 1:
        for grad in grads:
            grad.mul_(scale)
    dtypes = (parameter.dtype.to_real() for parameter in module.parameters())
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    return torch.tensor(total, dtype=dtype, device=grads[0].device if grads else None)


def _norm(grad: torch.Tensor) -> torch.Tensor:
    # A sparse gradient may list a row more than once, and it is their sum that counts.
    values = grad.coalesce().values() if grad.is_sparse else grad
    dtype = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=dtype)
    return norm


def _sum_of_squares(norms: list[torch.Tensor], team: comm.Team) -> float:
    total = torch.zeros(1, dtype=torch.float64, device=team.device)
    for device in dict.fromkeys(norm.device for norm in norms):
        # One copy from each device, as each makes the host wait.
        stacked = torch.stack([norm for norm in norms if norm.device == device])
        total += stacked.to(total.device).double().square().sum()
    return float(team.sum_(total))
