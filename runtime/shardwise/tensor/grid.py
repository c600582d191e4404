"""A device mesh as one rank sees it, and the state that belongs to it."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise.comm import Axis
from shardwise.tensor.cache import PlanCache
from shardwise.tensor.torch_private import leave_graph

_ATTRIBUTE = "_shardwise_grid"


class Grid:
    """One for each mesh object: thread ranks share modules, and their meshes compare equal."""

    def __init__(
        self, name: str, axes: tuple[Axis, ...], device_type: str, *, has_batches: bool = False
    ) -> None:
        self.name = name
        self.axes = axes
        self.device_type = device_type
        self.plans: PlanCache[Any] = PlanCache()
        self.warned: set[str] = set()
        self.has_batches = has_batches  # ranks have plain tensors of their own: see `batches`
        self._for_parameters: dict[str, Grid] = {}

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Grid":
        leave_graph()  # Dynamo fails hard on an attribute of a mesh that it does not know
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(
                f"Got {mesh!r} for the mesh. Pass a DeviceMesh, such as "
                'torch.distributed.init_device_mesh("cpu", (world_size,)).'
            )
        grid: Grid | None = getattr(mesh, _ATTRIBUTE, None)
        if grid is None:
            grid = _grid_of(mesh)
            setattr(mesh, _ATTRIBUTE, grid)
        return grid

    def for_parameters(self, beside: "Grid | None") -> "Grid":
        """Where a module's parameters lie, if each rank of this grid has its own batch.

        The axes of tensor parallelism, `beside`, come first, so that ours cut the pieces of theirs.
        """
        name = self.name if beside is None else f"{beside.name} by {self.name}"
        if name not in self._for_parameters:
            axes = self.axes if beside is None else beside.axes + self.axes
            self._for_parameters[name] = Grid(name, axes, self.device_type, has_batches=True)
        return self._for_parameters[name]

    def __deepcopy__(self, memo: dict[int, object]) -> "Grid":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The mesh stays picklable, and whoever loads it builds a grid of their own.
        return type(None), ()


def _grid_of(mesh: DeviceMesh) -> Grid:
    ranks, names = mesh.mesh, mesh.mesh_dim_names
    named = f", mesh_dim_names={names}" if names else ""
    name = f"DeviceMesh({mesh.device_type!r}, {ranks.tolist()}{named})"
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(
            f"Rank {dist.get_rank()} is not in {name}, so it can hold no part of a tensor "
            "there. Make this call on the mesh's own ranks only."
        )
    axes = []
    for dim, position in enumerate(coordinate):
        others = (*coordinate[:dim], *coordinate[dim + 1 :])
        line = ranks.movedim(dim, -1)[others].tolist()
        where = {rank: index for index, rank in enumerate(line)}
        group = mesh.get_group(dim)
        members = dist.get_process_group_ranks(group)
        axes.append(Axis(group, position, tuple(where[rank] for rank in members)))
    return Grid(name, tuple(axes), mesh.device_type)
