"""The unsharded model, whose results every sharded form gives too."""

import copy
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from shardwise.embeddings.batch import JaggedBatch, split_by_feature
from shardwise.embeddings.named import ByName, holding
from shardwise.embeddings.pooling import finish, weighted_sums
from shardwise.embeddings.processors import reweigh, unsaved_buffers
from shardwise.embeddings.tables import Table, check_tables, first_weight, rows_by_feature


class EmbeddingBags(nn.Module):
    """Looks up and pools every feature of a `JaggedBatch`, giving `{feature: [samples, dim]}`.

    `processors` maps a feature to a module whose `forward(ids, positions)` gives each id a weight.
    A table that has no `init` starts from the standard normal distribution.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        processors: Mapping[str, nn.Module] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._tables = check_tables(tables)
        self._rows = rows_by_feature(self._tables)
        given = _checked_processors({} if processors is None else processors, list(self._rows))
        self.tables = ByName(
            {
                table.name: holding(nn.Parameter(first_weight(table, device)))
                for table in self._tables
            }
        )
        # Moving to meta discards values. The caller's processors keep theirs, and sharding
        # starts from those.
        self._processors_before_meta: dict[str, nn.Module] = {}
        to_meta = device is not None and torch.device(device).type == "meta"
        if to_meta:
            self._processors_before_meta, given = given, copy.deepcopy(given)
        self.processors = ByName(given)
        # No state dict could bring these back.
        kept = unsaved_buffers(self.processors) if to_meta else []
        if device is not None:
            self.processors.to(device)
        for module, name, buffer in kept:
            setattr(module, name, buffer)

    def forward(self, batch: JaggedBatch) -> dict[str, Tensor]:
        features = split_by_feature(batch, self._rows)
        pooled = {}
        for table in self._tables:
            weight = self.tables[table.name].weight
            for feature in table.features:
                bags = features[feature].beside(weight)
                if feature in self.processors:
                    factors = self.processors[feature](bags.ids, bags.positions())
                    bags = reweigh(bags, feature, factors, weight.dtype)
                sums = weighted_sums(weight, bags, sparse=table.sparse)
                pooled[feature] = finish(sums, bags.lengths, table.pooling)
        return pooled


def check_unsharded(bags: object) -> None:
    if not isinstance(bags, EmbeddingBags):
        raise TypeError(
            f"Only an EmbeddingBags can be sharded, not a {type(bags).__name__}. To shard a "
            "trained model anew, load its full_state_dict() into an EmbeddingBags and pass that."
        )
    for table in bags._tables:
        shape = list(bags.tables[table.name].weight.shape)
        if shape != [table.rows, table.dim]:
            raise ValueError(
                f"Table {table.name!r} has a weight of shape {shape}, but rows={table.rows} and "
                f"dim={table.dim}. Make the two agree. If shard_module has split it, shard the "
                "embeddings first and their parent afterwards."
            )


def _checked_processors(processors: object, features: list[str]) -> dict[str, nn.Module]:
    if not isinstance(processors, Mapping | nn.ModuleDict):
        raise TypeError(f"processors must map features to modules, but is {processors!r}.")
    for feature, processor in processors.items():
        if feature not in features:
            raise ValueError(
                f"processors names the feature {feature!r}, which no table lists. "
                f"Use one of {features}."
            )
        if not isinstance(processor, nn.Module):
            raise TypeError(
                f"The processor of feature {feature!r} is {processor!r}. "
                "Pass an nn.Module whose forward takes ids and positions."
            )
    return dict(processors.items())
