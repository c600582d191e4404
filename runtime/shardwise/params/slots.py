"""The places where modules keep parameters, into which whole tensors are swapped for a while."""

from collections.abc import Iterator

import torch
from torch import nn

from shardwise.params.torch_private import parameter_table

_ATTRIBUTE = "_shardwise_slots"


class Slot:
    """One parameter attribute of one module.

    Units that share a submodule share its slots, and need not leave in the order they came.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self._table = parameter_table(module)
        self._name = name
        self.parameter: nn.Parameter = getattr(module, name)
        self._guests: dict[object, torch.Tensor] = {}

    @property
    def occupied(self) -> bool:
        return bool(self._guests)

    def check(self) -> None:
        if not self._guests and self._table.get(self._name) is not self.parameter:
            raise RuntimeError(
                f"The parameter {self._name!r} was replaced after shard_module, so it is no longer "
                "a shard. Write to it in place, inside summon_full_params."
            )

    def put(self, guest: object, tensor: torch.Tensor) -> None:
        self._table[self._name] = self._guests[guest] = tensor

    def remove(self, guest: object) -> None:
        if self._guests.pop(guest, None) is not None:
            self._table[self._name] = next(reversed(self._guests.values()), self.parameter)


def claim(module: nn.Module, names: list[str]) -> list[Slot]:
    """Mark the module as part of a unit, and give the slots of the named parameters."""
    slots: dict[str, Slot] = vars(module).setdefault(_ATTRIBUTE, {})
    return [slots.setdefault(name, Slot(module, name)) for name in names]


def is_claimed(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def slots_of(module: nn.Module) -> Iterator[Slot]:
    yield from vars(module).get(_ATTRIBUTE, {}).values()


def has_slot(module: nn.Module, name: str) -> bool:
    return name in vars(module).get(_ATTRIBUTE, {})
