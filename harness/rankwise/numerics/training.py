"""Reads what optimisers remember of the steps that they took before a `compare` block."""

import gc
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from rankwise.numerics.records import Training


def live_optimizers(wanted: Callable[[Optimizer], bool]) -> list[Optimizer]:
    """Those that have state. A parameter does not lead to its optimiser, so search the heap."""
    found = [
        weakref.ref(each)
        for each in gc.get_objects()
        if issubclass(type(each), Optimizer) and vars(each).get("state") and wanted(each)
    ]
    if found:
        gc.collect()  # a verdict must not depend on when garbage happens to be collected
    optimizers = [reference() for reference in found]
    return sorted((each for each in optimizers if each is not None), key=steps_of, reverse=True)


def steps_of(optimizer: Optimizer) -> float:
    """Adagrad has state from the start, with a count of 0. SGD keeps no count."""
    counts = (float(state.get("step", 1)) for state in optimizer.state.values() if state)
    return max(counts, default=0.0)


def squared_gradients(
    optimizer: Optimizer, group: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[torch.Tensor, Training] | None:
    """What an adaptive optimiser has gathered of one parameter's squared gradients."""
    steps = float(state.get("step", 0))
    if not steps:
        return None
    rate, eps = _highest_rate(optimizer, group), group.get("eps")
    if not isinstance(eps, float | int):
        return None
    if "exp_avg_sq" in state and "betas" in group:
        gathered = 1 - float(group["betas"][1]) ** steps
        return state["exp_avg_sq"], Training(steps, rate, eps, gathered)
    if isinstance(optimizer, torch.optim.RMSprop):
        # It does not correct for its empty start, so its first steps are the longer for it.
        rate /= math.sqrt(1 - group["alpha"]) * (1 - group["momentum"]) or 1
        return state["square_avg"], Training(steps, rate, eps)
    if isinstance(optimizer, torch.optim.Adagrad):
        return state["sum"], Training(steps, rate, eps)
    return None


def momentum(
    optimizer: Optimizer, group: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[torch.Tensor, float] | None:
    """SGD's sum of one parameter's recent gradients, and the rate at which it applies that."""
    buffer = state.get("momentum_buffer")
    if buffer is None or not isinstance(optimizer, torch.optim.SGD):
        return None
    return buffer, _highest_rate(optimizer, group)


def _highest_rate(optimizer: Optimizer, group: Mapping[str, Any]) -> float:
    """A schedule may have lowered it since."""
    rates = [optimizer.defaults.get("lr"), *map(group.get, ("lr", "initial_lr", "max_lr"))]
    return max(float(rate or 0) for rate in rates)
