"""The modules that make up a unit, and a check that no parameter has joined them since."""

from collections.abc import Iterable

from torch import nn

from shardwise.params import slots
from shardwise.params.torch_private import child_table, parameter_table
from shardwise.state import layout_of


class Members:
    """Checked before every forward, so it searches only where something has changed."""

    def __init__(self, members: Iterable[tuple[str, nn.Module]]) -> None:
        self._members = [
            (prefix, module, dict(child_table(module)), _parameter_names(module))
            for prefix, module in members
        ]

    def check(self) -> None:
        for prefix, module, children, names in self._members:
            if child_table(module) != children or _parameter_names(module) != names:
                _check_sharded(prefix, module)


def _parameter_names(module: nn.Module) -> list[str]:
    return [name for name, value in parameter_table(module).items() if value is not None]


def _check_sharded(prefix: str, module: nn.Module) -> None:
    for path, inner in module.named_modules(prefix=prefix.removesuffix(".")):
        for name, value in parameter_table(inner).items():
            # A slot has a check of its own.
            if type(value) is not nn.Parameter or slots.has_slot(inner, name):
                continue
            if value.requires_grad and layout_of(value) is None:
                raise RuntimeError(
                    f"{path}{'.' if path else ''}{name} was added after shard_module, so its "
                    "gradient would not be averaged over the ranks. Add it before sharding, "
                    "or call shard_module on the new module too."
                )
