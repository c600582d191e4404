"""A model that holds every rank's shards in one process."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.embeddings.bags import EmbeddingBags, check_unsharded
from shardwise.embeddings.batch import JaggedBatch
from shardwise.embeddings.materialise import draw_seed, draw_shard, real_processors
from shardwise.embeddings.named import is_attribute
from shardwise.embeddings.plan import Layout, lay_out
from shardwise.embeddings.pooling import Bags
from shardwise.embeddings.processors import PositionWeights, unsaved_buffers
from shardwise.embeddings.tables import positive_int, rows_by_feature
from shardwise.serving import stored
from shardwise.serving.loading import LoadsWhole


class ServedEmbeddings(LoadsWhole):
    """What `shard_for_serving` returns.

    FX traces `forward`, so it touches tensors only through `stored`, and sizes are plain ints:
    they become literals in the graph's code, which no device has to be sent.
    """

    def __init__(self, layouts: Sequence[Layout], ranks: Sequence[nn.Module]) -> None:
        super().__init__()
        self._layouts = layouts
        self._rows = tuple(rows_by_feature(layout.table for layout in layouts).items())
        self.ranks = nn.ModuleList(ranks)

    def forward(self, batch: JaggedBatch) -> dict[str, Tensor]:
        features = stored.split_batch(batch, self._rows)
        first: Any = self.ranks[0]
        home = _member(first.tables, next(iter(first.tables)), features).weight
        pooled: dict[str, Tensor] = {}
        for layout in self._layouts:
            for feature in layout.table.features:
                bags = features[len(pooled)]
                parts = [
                    self._look_up(rank, layout, feature, bags, share)
                    for rank, share in self._route(layout, bags).items()
                ]
                mode = layout.table.pooling
                pooled[feature] = stored.merge(bags, parts, layout.sharding, mode, home)
        return pooled

    def _route(self, layout: Layout, bags: Bags) -> dict[int, Bags]:
        holders = _holders(layout)
        if layout.sharding != "row_wise":
            return dict.fromkeys(holders, bags)
        shares = stored.split_rows(bags, layout.block_size, len(holders))
        return {rank: shares[rank] for rank in holders}

    def _look_up(self, rank: int, layout: Layout, feature: str, whole: Bags, share: Bags) -> Tensor:
        owned: Any = self.ranks[rank]
        weight = _member(owned.tables, layout.table.name, share).weight
        share = stored.send(share, weight)
        if feature in owned.processors:
            # Only of our own processor is it known that an id's weight depends on no other id.
            is_ours = type(owned.processors[feature]) is PositionWeights
            needs_whole = layout.sharding == "row_wise" and not is_ours
            seen = stored.send(whole, weight) if needs_whole else share
            inputs = stored.ids_and_positions(seen)
            factors = _member(owned.processors, feature, seen)(inputs[0], inputs[1])
            if needs_whole:
                factors = stored.share_of_factors(share, seen, feature, factors)
            share = stored.weigh(share, feature, factors, weight)
        return stored.look_up(share, weight, layout.shards[rank].rows.start)


def shard_for_serving(
    bags: EmbeddingBags,
    plan: Mapping[str, str] | None = None,
    *,
    world_size: int,
    devices: Sequence[torch.device | str] | None = None,
) -> nn.Module:
    """Copy `bags` into `world_size` ranks' shards, all held by this process, for inference.

    Rank r's are under `ranks.<r>.`, on `devices[r]` or else where the tables are now, be that the
    meta device. Outputs are on rank 0's device. No process group is needed.
    """
    check_unsharded(bags)
    world_size = positive_int("world_size", world_size)
    layouts = lay_out(bags._tables, plan, world_size)
    places = _checked_devices(devices, world_size)
    ranks: list[Any] = [nn.Module() for _ in places]
    for owned in ranks:
        owned.tables, owned.processors = stored.Members({}), stored.Members({})
    processors = {feature: bags.processors[feature] for feature in bags.processors}
    targets = [place or weight.device for place in places for weight in bags.tables.parameters()]
    if any(target.type != "meta" for target in targets):
        processors = real_processors(bags)

    for layout in layouts:
        table = layout.table
        whole = bags.tables[table.name].weight.detach()
        seed = None
        for rank in _holders(layout):
            shard, device = layout.shards[rank], places[rank] or whole.device
            if whole.is_meta and device.type != "meta":
                seed = draw_seed() if seed is None else seed
                values = draw_shard(table, shard, seed, whole.dtype, device)
            else:
                values = whole[shard.index].to(device, copy=True).contiguous()
            ranks[rank].tables[table.name] = stored.TableShard(values, shard.corner)
            for feature in table.features:
                if feature in processors:
                    ranks[rank].processors[feature] = _own_copy(processors[feature], device)
    return ServedEmbeddings(layouts, ranks).requires_grad_(False).eval()


def _own_copy(processor: nn.Module, device: torch.device) -> nn.Module:
    # FX names a module by its identity, so one that two ranks shared would be traced as the first
    # rank's alone. That goes for the meta device too, where there seems to be nothing to copy.
    own = copy.deepcopy(processor).to(device)
    # A graph that was traced on the meta device gets its values from the state dict alone.
    for module, name, buffer in unsaved_buffers(own):
        module.register_buffer(name, buffer, persistent=True)
    return own


def _holders(layout: Layout) -> list[int]:
    """A split table is on every rank, even one whose shard is empty, so that keys are regular."""
    split = layout.sharding != "table_wise"
    return [rank for rank, shard in enumerate(layout.shards) if split or shard.size]


def _member(members: stored.Members, name: str, traced: object) -> Any:
    return members[name] if is_attribute(members, name) else stored.member(members, name, traced)


def _checked_devices(
    devices: Sequence[torch.device | str] | None, world_size: int
) -> Sequence[torch.device | None]:
    if devices is None:
        return [None] * world_size
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise TypeError(
            f"devices is {devices!r}. Pass one device a rank, as in [{devices!r}] * {world_size}."
        )
    if len(devices) != world_size:
        raise ValueError(
            f"devices has {len(devices)} entries, but world_size is {world_size}. "
            "Pass one device a rank; ranks may share one."
        )
    return [torch.device(device) for device in devices]
