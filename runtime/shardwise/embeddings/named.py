"""A container of modules that, unlike `nn.ModuleDict`, takes any name."""

import keyword
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

# Methods of nn.Module that a parent never calls on its children, so a member may hide them.
# Paths such as `get_parameter("tables.type.weight")` then lead to the member.
_MAY_HIDE = frozenset({"cpu", "cuda", "double", "eval", "float", "forward", "half", "to", "type"})


class ByName(nn.Module):
    """Tables or processors, as `container[name]`."""

    def __init__(self, members: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, member in members.items():
            self[name] = member

    def __getitem__(self, name: str) -> Any:
        return self._modules[name]

    def __setitem__(self, name: str, member: nn.Module) -> None:
        # `add_module` refuses the name of any attribute.
        self._modules[name] = member
        if name in _MAY_HIDE:
            vars(self)[name] = member

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self[name] = value
        elif name == "training":  # nn.Module would refuse the flag if a member had this name
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


def is_attribute(container: ByName, name: str) -> bool:
    """Whether source code that pastes in `name` as an attribute, as FX's does, finds the member."""
    pastes = name.isascii() and name.isprintable() and not set(name) & set('"\\')
    return pastes and not keyword.iskeyword(name) and getattr(container, name) is container[name]


def holding(weight: nn.Parameter) -> nn.Module:
    """The module behind a key `tables.<name>.weight`."""
    module = nn.Module()
    module.weight = weight
    return module
