"""What one call of `shard_module` takes in: modules, parameters and buffers, by name."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from shardwise.params.on_mesh import MeshLayout
from shardwise.params.rows import RowLayout
from shardwise.params.torch_private import parameter_table
from shardwise.params.unit import own_units
from shardwise.state import layout_of
from shardwise.tensor import ShardedTensor, pieces
from shardwise.tensor.grid import Grid


@dataclass(frozen=True)
class Contents:
    """All that no inner unit has."""

    members: dict[str, nn.Module]  # by the prefix of their keys
    parameters: dict[str, nn.Parameter]
    buffers: dict[str, torch.Tensor]

    @classmethod
    def of(cls, module: nn.Module) -> "Contents":
        members = dict(unit_members(module))
        parameters = {
            prefix + name: parameter
            for prefix, member in members.items()
            for name, parameter in own_parameters(member).items()
        }
        buffers = {
            prefix + name: buffer
            for prefix, member in members.items()
            for name, buffer in member.named_buffers(recurse=False)
        }
        return cls(members, parameters, buffers)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {**self.parameters, **self.buffers}


def unit_members(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The module and those within it, as far as the next units, each with its keys' prefix."""
    yield prefix, module
    for name, child in module.named_children():
        if not own_units(child):
            yield from unit_members(child, f"{prefix}{name}.")


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Leaves out those that something else has sharded, such as embedding tables."""
    return {
        name: parameter  # type: ignore[misc]
        for name, parameter in parameter_table(module).items()
        if parameter is not None and isinstance(layout_of(parameter), RowLayout | None)
    }


def parallel_grid(parameter: torch.Tensor) -> Grid | None:
    """The mesh of the tensor parallelism that the parameter lies on, apart from our sharding."""
    layout = layout_of(parameter)
    if isinstance(layout, MeshLayout):
        return layout.beside
    return pieces.spec_of(parameter).grid if isinstance(parameter, ShardedTensor) else None
