"""Make `GradScaler` skip a step on every rank if one rank's plain shard has overflowed."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise import comm
from shardwise.state import layout_of
from shardwise.tensor import ShardedTensor

# This private method finds the overflows, for each device. The class has no hook.
_METHOD = "_unscale_grads_"


def install() -> None:
    unscale = getattr(torch.amp.GradScaler, _METHOD)

    @functools.wraps(unscale)
    def unscale_together(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        found = unscale(scaler, optimizer, *args, **kwargs)
        _share(found, optimizer)
        return found

    setattr(torch.amp.GradScaler, _METHOD, unscale_together)


def _share(found: dict[torch.device, torch.Tensor], optimizer: Optimizer) -> None:
    groups = {
        layout.group: parameter.device
        for settings in optimizer.param_groups
        for parameter in settings["params"]
        if not isinstance(parameter, ShardedTensor) and (layout := layout_of(parameter))
    }
    for group, device in groups.items():
        team = comm.Team.of(group)
        overflows = torch.zeros((), dtype=torch.float32, device=team.device)
        for flag in found.values():
            overflows += flag.to(team.device)
        anywhere = (team.sum_(overflows) > 0).float()
        # A rank that holds no part of any table has no gradient, and so no flag yet.
        for place in list(found) or [device]:
            found[place] = anywhere.to(place)
