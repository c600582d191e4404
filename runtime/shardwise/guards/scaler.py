"""Make `GradScaler` skip a step on every rank if one rank's plain shard has overflowed."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise import comm
from shardwise.state import compute_device, layout_of
from shardwise.tensor import ShardedTensor

# This private method finds the overflows, for each device. The class has no hook.
_METHOD = "_unscale_grads_"


def install() -> None:
    unscale = getattr(torch.amp.GradScaler, _METHOD)

    @functools.wraps(unscale)
    def unscale_together(
        scaler: Any,
        optimizer: Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if _has_offloaded(optimizer):
            # Torch would download these two without blocking, and use them at once.
            inv_scale, found_inf = inv_scale.cpu(), found_inf.cpu()
        found = unscale(scaler, optimizer, inv_scale, found_inf, *args, **kwargs)
        _share(found, optimizer)
        return found

    setattr(torch.amp.GradScaler, _METHOD, unscale_together)


def _has_offloaded(optimizer: Optimizer) -> bool:
    parameters = (each for settings in optimizer.param_groups for each in settings["params"])
    return any(compute_device(parameter) != parameter.device for parameter in parameters)


def _share(found: dict[torch.device, torch.Tensor], optimizer: Optimizer) -> None:
    groups = {}
    for settings in optimizer.param_groups:
        for parameter in settings["params"]:
            layout = layout_of(parameter)
            if layout is not None and not isinstance(parameter, ShardedTensor):
                groups[layout.group] = parameter
    for group, parameter in groups.items():
        team = comm.Team.of(group)
        with comm.on_gpu([compute_device(parameter)]):
            overflows = torch.zeros((), dtype=torch.float32, device=team.device)
        for flag in found.values():
            overflows += flag.to(overflows.device)
        anywhere = (team.sum_(overflows) > 0).float()
        # A rank that holds no part of any table has no gradient, and so no flag yet.
        for place in list(found) or [parameter.device]:
            found[place] = anywhere.to(place)
