"""Refuse to step plain shards with an optimiser whose update of one row depends on the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode  # torch gives it no public name

from shardwise.state import Layout, layout_of
from shardwise.state.trial import like_optimizer
from shardwise.tensor import ShardedTensor

_ELEMENT_WISE = (
    optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam,
    optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, optim.SparseAdam,
)  # fmt: skip
_ATTRIBUTE = "_shardwise_checked"


@dataclass
class _Checked:
    """What is known of one optimiser, so that a step checks only parameters that are new to it."""

    parameters: set[int] = field(default_factory=set)
    # By the position of a group, the number of dimensions, and the one that is cut.
    mixes: dict[tuple[int, int, int], bool] = field(default_factory=dict)


def install() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling():
        return
    checked: _Checked = vars(optimizer).get(_ATTRIBUTE) or _Checked()
    for position, settings in enumerate(optimizer.param_groups):
        for parameter in settings["params"]:
            if id(parameter) in checked.parameters:
                continue
            layout = layout_of(parameter)
            if layout is None or layout.summoned or isinstance(parameter, ShardedTensor):
                continue
            if parameter.requires_grad:
                vars(optimizer)[_ATTRIBUTE] = checked
                _check_element_wise(optimizer, position, layout, checked)
                _check_state(optimizer, parameter, layout)
                checked.parameters.add(id(parameter))


def _check_element_wise(
    optimizer: Optimizer, position: int, layout: Layout, checked: _Checked
) -> None:
    if type(optimizer) in _ELEMENT_WISE:
        return
    for dim in layout.cut_dims:
        key = position, len(layout.shape), dim
        if key not in checked.mixes:
            checked.mixes[key] = _mixes(optimizer, optimizer.param_groups[position], *key[1:])
        if checked.mixes[key]:
            raise TypeError(
                f"{type(optimizer).__name__} is not element-wise, so it would take each rank's "
                "shard for a whole parameter and train to other weights. Pass mesh= to "
                "shard_module, under which any optimiser works, or use an element-wise one."
            )


def _check_state(optimizer: Optimizer, parameter: nn.Parameter, layout: Layout) -> None:
    for key, value in optimizer.state.get(parameter, {}).items():
        if layout.cut_dims and isinstance(value, torch.Tensor) and value.shape == layout.shape:
            raise RuntimeError(
                f"This {type(optimizer).__name__} has {key!r} for a whole parameter, which is a "
                "shard now. Make the optimiser after sharding, or pass mesh= to shard_module."
            )


def _mixes(optimizer: Optimizer, settings: Mapping[str, Any], ndim: int, dim: int) -> bool:
    """Train two toys that differ only in their second halves, and see if their first halves do.

    An optimiser that cannot be tried in this way gets the benefit of the doubt.
    """
    if isinstance(settings.get("lr"), float | torch.Tensor):
        settings = {**settings, "lr": 0.1}  # a schedule may start from zero
    halves = []
    for scale in (1.0, 1.0, 30.0):
        generator = torch.Generator().manual_seed(0)
        start, target = torch.rand((2, *(4,) * ndim), generator=generator, device="cpu") + 0.5
        start.narrow(dim, 2, 2).mul_(scale)
        try:
            with torch.random.fork_rng(devices=[]), _Alone():  # type: ignore[no-untyped-call]
                halves.append(_train(optimizer, settings, start, target).narrow(dim, 0, 2))
        except Exception:
            return False
    first, again, other = halves
    # One that does not repeat itself, as it draws numbers of its own, tells nothing.
    return torch.equal(first, again) and not torch.equal(first, other)


def _train(
    optimizer: Optimizer, settings: Mapping[str, Any], start: torch.Tensor, target: torch.Tensor
) -> torch.Tensor:
    toy = nn.Parameter(start.clone())
    like = like_optimizer(optimizer, settings, toy)

    def closure() -> Any:
        toy.grad = toy.detach() * target
        return (toy.grad * toy.detach()).sum() / 2

    for _ in range(3):
        closure()
        if isinstance(like, optim.LBFGS):
            like.step(closure)
        else:
            like.step()
    return toy.detach()


class _Alone(TorchDispatchMode):
    """Stops an optimiser that communicates: it knows of the other ranks, and may well be right."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise RuntimeError("A trial step must not communicate.")
        return op(*args, **(kwargs or {}))
