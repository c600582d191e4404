"""The model that one rank trains: its shard of each table, and a copy of each processor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from shardwise import state
from shardwise.embeddings.batch import JaggedBatch, split_by_feature
from shardwise.embeddings.lookup import look_up
from shardwise.embeddings.memory import GradientMemory
from shardwise.embeddings.named import ByName, holding
from shardwise.embeddings.pooling import Bags, finish
from shardwise.embeddings.processors import reweigh
from shardwise.embeddings.replicas import with_mean_gradients
from shardwise.embeddings.routes import Lane, Routes
from shardwise.embeddings.tables import rows_by_feature


class ShardedEmbeddings(nn.Module):
    """What `shard_embeddings` returns. All ranks call it together, each with its own batch."""

    def __init__(
        self,
        routes: Routes,
        shards: Mapping[str, nn.Parameter],
        processors: Mapping[str, nn.Module],
    ) -> None:
        super().__init__()
        self._routes = routes
        self._rows = rows_by_feature(layout.table for layout in routes.layouts)
        self._memories = [GradientMemory() for _ in routes.layouts]
        self.tables = ByName({name: holding(shard) for name, shard in shards.items()})
        self.processors = ByName(processors)
        self._declare_layouts()
        state.watch_state_dict(self)
        # Loading with `assign=True` makes new parameters, and so does a deep copy.
        self.register_load_state_dict_post_hook(ShardedEmbeddings._declare_layouts)  # type: ignore[no-untyped-call]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._declare_layouts()

    def forward(self, batch: JaggedBatch) -> dict[str, Tensor]:
        routes = self._routes
        shards = [self.tables[layout.table.name].weight for layout in routes.layouts]
        learning = torch.is_grad_enabled() and len(self.processors) > 0
        learned = [p for p in self.processors.parameters() if p.requires_grad] if learning else []
        stand_ins = with_mean_gradients(learned, routes.group)
        shares: dict[Lane, Bags] = {}
        try:
            features = self._prepare(batch, shards, dict(zip(learned, stand_ins, strict=True)))
            shares = routes.divide(features)
        except Exception as error:
            routes.announce(error, shards[0].device)
            raise
        manifest = routes.announce(shares, shards[0].device)
        sums = look_up(routes, manifest, shares, shards, self._memories, stand_ins)
        return {
            feature: finish(sums[feature], features[feature].lengths, layout.table.pooling)
            for feature, layout in routes.features.items()
        }

    def extra_repr(self) -> str:
        return f"plan={ {layout.table.name: layout.sharding for layout in self._routes.layouts} }"

    def _declare_layouts(self, _unmatched_keys: object = None) -> None:
        """A parameter with no layout would be saved and clipped as if it were the whole table."""
        group = self._routes.group
        for layout in self._routes.layouts:
            table = layout.table
            shard = self.tables[table.name].weight
            if state.layout_of(shard) is None:
                boxes = tuple(state.Box(part.corner, part.shape) for part in layout.shards)
                state.set_layout(shard, state.Layout((table.rows, table.dim), boxes, group))
        for parameter in self.processors.parameters():
            if state.layout_of(parameter) is None:
                state.set_layout(parameter, state.Layout.replicated(parameter.shape, group))

    def _prepare(
        self,
        batch: JaggedBatch,
        shards: Sequence[Tensor],
        stand_ins: Mapping[nn.Parameter, Tensor],
    ) -> dict[str, Bags]:
        """Check the batch and weigh its ids.

        Processors run here, where the bags are still whole, so they see just what they would in
        the unsharded model, and no positions need travel.
        """
        features = split_by_feature(batch, self._rows)
        for layout, shard in zip(self._routes.layouts, shards, strict=True):
            for feature in layout.table.features:
                bags = features[feature].beside(shard)
                if feature in self.processors:
                    processor = self.processors[feature]
                    swaps = {
                        n: stand_ins[p] for n, p in processor.named_parameters() if p in stand_ins
                    }
                    factors = functional_call(processor, swaps, (bags.ids, bags.positions()))
                    bags = reweigh(bags, feature, factors, shard.dtype)
                features[feature] = bags
        return features
