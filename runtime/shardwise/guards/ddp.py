"""Refuse `DistributedDataParallel` around shards, over which it would broadcast rank 0's."""

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shardwise import comm
from shardwise.state import Layout, layout_of
from shardwise.tensor import ShardedTensor


def install() -> None:
    # DDP stores the module after it has chosen its group, and before it communicates.
    register_module_module_registration_hook(_check)


def _check(parent: nn.Module, attribute: str, module: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or attribute != "module" or module is None:
        return
    replicas = set(dist.get_process_group_ranks(parent.process_group))
    for name, parameter in module.named_parameters():
        layout = layout_of(parameter)
        if layout is None or name in parent.parameters_to_ignore:
            continue
        if isinstance(parameter, ShardedTensor) or _differs_among(replicas, layout):
            raise ValueError(
                f"DistributedDataParallel would overwrite the shards of {name} with rank 0's. Use "
                "shard_module(model, mesh=...) in its place: strategy='no_shard' replicates what "
                "is not sharded yet, and a 2-D mesh both replicates and shards."
            )


def _differs_among(ranks: set[int], layout: Layout) -> bool:
    """Whether two of the ranks hold different parts. DDP across groups of shards is right."""
    members = dist.get_process_group_ranks(comm.Axis.of(layout.group).group)
    return len({box for rank, box in zip(members, layout.boxes, strict=True) if rank in ranks}) > 1
