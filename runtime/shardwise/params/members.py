"""The modules that make up a unit, and checks against two mistakes that give wrong numbers."""

from collections.abc import Iterable

import torch
from torch import nn

from shardwise.params import slots
from shardwise.params.rows import row_layout
from shardwise.params.torch_private import child_table, parameter_table
from shardwise.state import layout_of
from shardwise.tensor import ShardedTensor


class Members:
    """Finds parameters added since. It runs in every forward, so it searches only what changed."""

    def __init__(self, members: Iterable[tuple[str, nn.Module]]) -> None:
        self._members = [
            (prefix, module, dict(child_table(module)), _parameter_names(module))
            for prefix, module in members
        ]

    def check(self) -> None:
        for prefix, module, children, names in self._members:
            if child_table(module) != children or _parameter_names(module) != names:
                _check_sharded(prefix, module)


def refuse_call_outside_unit(module: nn.Module, args: object) -> None:
    """A forward pre-hook, for a module whose parameters belong to a unit around it."""
    if torch.compiler.is_compiling():
        return
    for slot in slots.slots_of(module):
        if not (slot.occupied or _usable_as_it_is(slot.parameter)):
            raise RuntimeError(
                f"This {type(module).__name__} was called outside the sharded module around it, "
                "so nothing gathers its parameters or averages their gradients. Call that module, "
                "and not its forward(); or shard this one first; or use summon_full_params."
            )


def _usable_as_it_is(parameter: nn.Parameter) -> bool:
    layout = row_layout(parameter)
    if layout.summoned:
        return layout.is_whole(parameter)
    if isinstance(parameter, ShardedTensor):
        return False
    return not (layout.options.sharded or (parameter.requires_grad and torch.is_grad_enabled()))


def _parameter_names(module: nn.Module) -> list[str]:
    return [name for name, value in parameter_table(module).items() if value is not None]


def _check_sharded(prefix: str, module: nn.Module) -> None:
    for path, inner in module.named_modules(prefix=prefix.removesuffix(".")):
        for name, value in parameter_table(inner).items():
            # A slot has a check of its own.
            ours = isinstance(value, nn.Parameter) and type(value) in (nn.Parameter, ShardedTensor)
            if value is None or not ours or slots.has_slot(inner, name):
                continue
            if value.requires_grad and layout_of(value) is None:
                raise RuntimeError(
                    f"{path}{'.' if path else ''}{name} was added after shard_module, so its "
                    "gradient would not be averaged over the ranks. Add it before sharding, "
                    "or call shard_module on the new module too."
                )
