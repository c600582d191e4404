"""The arguments of `shard_module`, checked."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from shardwise import comm
from shardwise.tensor.grid import Grid

STRATEGIES = ("full_shard", "shard_grad_op", "no_shard")


@dataclass(frozen=True)
class Options:
    """Those of one call."""

    strategy: str
    device: torch.device
    cpu_offload: bool
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    group: dist.ProcessGroup | None  # the ranks whose shards make a whole
    grid: Grid | None  # of `mesh=`, whose last axis is `group`
    ranks: frozenset[int]  # all whose gradients are averaged, by their numbers in the program
    seed: int = 0  # tells this call from others, and is the same on all of those ranks

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise ValueError(
                f"strategy={self.strategy!r} is unknown. "
                f"Pass one of {', '.join(map(repr, STRATEGIES))}."
            )
        if not isinstance(self.cpu_offload, bool):
            raise TypeError(f"cpu_offload={self.cpu_offload!r} is not a bool. Pass True or False.")
        for name in ("param_dtype", "reduce_dtype"):
            dtype = getattr(self, name)
            if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
                raise TypeError(
                    f"{name}={dtype!r} is not a floating-point dtype. "
                    "Pass one such as torch.bfloat16, or None."
                )
        if self.device.type == "meta":
            raise ValueError("Nothing can be computed on 'meta'. Pass a real device.")
        if self.grid is not None and len(self.grid.axes) > 2:
            raise ValueError(
                f"mesh= has {len(self.grid.axes)} dimensions. Pass one to shard over, or two to "
                'replicate and shard over, as in mesh["replicate", "shard"].'
            )

    def for_shape(self, shape: tuple[int, ...]) -> "Options":
        """A `ShardedTensor` with no dimension cannot be cut, so every rank keeps a scalar."""
        return self if shape or self.grid is None else replace(self, strategy="no_shard")

    @property
    def team(self) -> comm.Team:
        """All the ranks whose gradients are averaged."""
        return comm.Team.of(self.group) if self.grid is None else comm.Team(self.grid.axes)

    @property
    def axis(self) -> comm.Axis:
        """The ranks of `group`, in the order of their rows."""
        return self.team.axes[-1]

    @property
    def replicas(self) -> comm.Team:
        """The ranks that hold the same rows as this one, under hybrid sharding."""
        return comm.Team(() if self.grid is None else self.grid.axes[:-1])

    @property
    def sharded(self) -> bool:
        return self.strategy != "no_shard"

    @property
    def frees_after_forward(self) -> bool:
        return self.strategy == "full_shard"

    @property
    def resting_device(self) -> torch.device:
        """Where shards and their gradients are kept."""
        return torch.device("cpu") if self.cpu_offload else self.device

    @property
    def uploads(self) -> bool:
        return self.resting_device != self.device
