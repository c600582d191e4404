"""Builds one rank's part of a model for training, from rank 0's values."""

from collections.abc import Mapping, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise import comm
from shardwise.embeddings.bags import EmbeddingBags, check_unsharded
from shardwise.embeddings.materialise import draw_seed, draw_shard, real_processors
from shardwise.embeddings.memory import empty_rows
from shardwise.embeddings.named import ByName
from shardwise.embeddings.plan import Layout, lay_out
from shardwise.embeddings.prefetch import table_parameter
from shardwise.embeddings.routes import Routes
from shardwise.embeddings.trained import ShardedEmbeddings
from shardwise.state import on_the_modules_gpu

# Keeps these messages apart from the program's own.
_TAG = 0x5345


@on_the_modules_gpu
def shard_embeddings(
    bags: EmbeddingBags,
    plan: Mapping[str, str] | None = None,
    *,
    device: torch.device | str | None = None,
    group: dist.ProcessGroup | None = None,
) -> nn.Module:
    """Return this rank's part of `bags`, which is left as it was. Call it on every rank of `group`.

    `plan` maps a table's name to "table_wise", "row_wise" or "column_wise"; tables that it leaves
    out are placed so as to balance memory. Values are rank 0's, or are drawn shard by shard if its
    tables are on the meta device. `device` defaults to where the tables are, or the CPU for meta.
    """
    if dist.get_rank(group) < 0:
        raise ValueError("This rank is not in `group`. Call shard_embeddings on its ranks only.")
    with comm.all_or_none(group):
        check_unsharded(bags)
        layouts = lay_out(bags._tables, plan, dist.get_world_size(group))
        wholes = _untied_weights(bags)
        place = _checked_device(device, wholes[0].device)
        processors = ByName(real_processors(bags)).to(place)
    comm.require_same(_outline(layouts, wholes, processors), "the embeddings and their plan", group)

    # Every rank draws, so that generators that were in step stay so.
    seeds = [draw_seed() if whole.is_meta else None for whole in wholes]
    dist.broadcast_object_list(seeds, group=group, group_src=0)
    routes = Routes(layouts, group)
    drawn = {}
    with comm.all_or_none(group):  # a table's `init` runs only on the ranks that hold some of it
        for layout, whole, seed in zip(layouts, wholes, seeds, strict=True):
            if seed is not None:
                table, mine = layout.table, layout.shards[routes.rank]
                drawn[table.name] = draw_shard(table, mine, seed, whole.dtype, place)
    shards = {}
    for layout, whole in zip(layouts, wholes, strict=True):
        table = layout.table
        values = drawn.get(table.name)
        if values is None:
            values = _scatter(whole.detach(), layout, group).to(place)
        shards[table.name] = table_parameter(values, whole.requires_grad, table.sparse)
    _replicate(processors, group)
    trained = ShardedEmbeddings(routes, shards, {name: processors[name] for name in processors})
    trained.training = bags.training
    return trained


def _scatter(whole: Tensor, layout: Layout, group: dist.ProcessGroup | None) -> Tensor:
    """This rank's shard of rank 0's table. One travels at a time, as a GPU may not fit them all."""
    rank, wire = dist.get_rank(group), comm.transport_device(group)
    mine = empty_rows(layout.shards[rank].shape, whole.dtype, wire)
    if rank == 0:
        mine.copy_(whole[layout.shards[0].index])
        for other, shard in enumerate(layout.shards[1:], start=1):
            if shard.size:
                part = whole[shard.index].to(wire).contiguous()
                dist.send(part, group=group, tag=_TAG, group_dst=other)
    elif mine.numel():
        dist.recv(mine, group=group, tag=_TAG, group_src=0)
    return mine


def _replicate(processors: nn.Module, group: dist.ProcessGroup | None) -> None:
    for tensor in chain(processors.parameters(), processors.buffers()):
        values = tensor.detach().to(comm.transport_device(group)).contiguous()
        dist.broadcast(values, group=group, group_src=0)
        tensor.detach().copy_(values)


def _outline(layouts: Sequence[Layout], wholes: Sequence[Tensor], processors: ByName) -> object:
    """All that must be the same on every rank."""
    named = [(f"{x.table}, {x.sharding}", w) for x, w in zip(layouts, wholes, strict=True)]
    named += processors.named_parameters("processors")
    named += processors.named_buffers("processors")
    return [
        *(f"{n} ({t.dtype}{list(t.shape)}, requires_grad={t.requires_grad})" for n, t in named),
        *(f"processors.{f} ({type(processors[f]).__name__})" for f in sorted(processors)),
    ]


def _untied_weights(bags: EmbeddingBags) -> list[Tensor]:
    names: dict[Tensor, str] = {}
    for table in bags._tables:
        first = names.setdefault(bags.tables[table.name].weight, table.name)
        if first != table.name:
            raise ValueError(
                f"Tables {first!r} and {table.name!r} share one weight, but would be sharded and "
                "trained apart. Make them one Table that lists the features of both."
            )
    for feature in bags.processors:
        for parameter in bags.processors[feature].parameters():
            if parameter in names:
                raise ValueError(
                    f"Table {names[parameter]!r} shares its weight with the processor of feature "
                    f"{feature!r}, but they would be trained apart. Give the processor its own."
                )
    return list(names)


def _checked_device(device: torch.device | str | None, current: torch.device) -> torch.device:
    if device is None:
        return torch.device("cpu") if current.type == "meta" else current
    if torch.device(device).type == "meta":
        raise ValueError(
            f"device={device!r} cannot hold shards to train. Build the EmbeddingBags on the meta "
            "device, and pass here the device that its shards should be made on."
        )
    torch.empty(0, device=device)  # a rank that lacks the device finds out while all can be told
    return torch.device(device)
