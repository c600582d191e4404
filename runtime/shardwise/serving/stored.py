"""Everything that a saved graph refers to by name.

A saved graph is source code that calls these functions, and a pickle of these classes. It must
open in every later release. So this module's path, its names, their arguments and the classes'
attributes never change: add a new name instead. The graph only passes `Bags` from one function
to the next, so that class may change freely.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.fx
from torch import Tensor, nn

from shardwise.embeddings import pooling
from shardwise.embeddings.batch import JaggedBatch, split_by_feature
from shardwise.embeddings.named import ByName
from shardwise.embeddings.pooling import Bags
from shardwise.embeddings.processors import checked_factors, reweigh
from shardwise.serving.loading import LoadsWhole


class Members(ByName):
    """One rank's tables, or its processors."""


class TableShard(nn.Module):
    """Part of a table. `weight[0, 0]` is at row and column `_corner` of the whole."""

    def __init__(self, weight: Tensor, corner: tuple[int, int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self._corner = corner


class ServedGraph(LoadsWhole, torch.fx.GraphModule):
    """What `trace` returns."""

    def __reduce__(self) -> Any:
        # FX rebuilds any subclass as a plain GraphModule.
        return ServedGraph.reopen, super().__reduce__()

    @classmethod
    def reopen(cls, rebuild: Callable[..., torch.fx.GraphModule], arguments: Any) -> "ServedGraph":
        plain = rebuild(*arguments)
        graph = cls(plain, torch.fx.Graph(), class_name=cls.__name__)
        vars(graph).update(vars(plain))
        graph.graph = plain.graph
        return graph


@torch.fx.wrap
def split_batch(batch: JaggedBatch, rows: Sequence[tuple[str, int]]) -> list[Bags]:
    """Check the batch, and give the bags of each feature in `rows`."""
    features = split_by_feature(batch, dict(rows))
    return [features[feature] for feature, _ in rows]


@torch.fx.wrap
def split_rows(bags: Bags, block_size: int, blocks: int) -> list[Bags]:
    return pooling.split_rows(bags, block_size, blocks)


@torch.fx.wrap
def send(bags: Bags, weight: Tensor) -> Bags:
    return bags.beside(weight)


@torch.fx.wrap
def ids_and_positions(bags: Bags) -> tuple[Tensor, Tensor]:
    return bags.ids, bags.positions()


@torch.fx.wrap
def weigh(bags: Bags, feature: str, factors: Tensor, weight: Tensor) -> Bags:
    return reweigh(bags, feature, factors, weight.dtype)


@torch.fx.wrap
def share_of_factors(share: Bags, whole: Bags, feature: str, factors: Tensor) -> Tensor:
    """Of what a processor gave for the `whole` bags, the weights of the ids in `share`."""
    return share.part_of(checked_factors(whole, feature, factors).to(share.ids.device))


@torch.fx.wrap
def look_up(bags: Bags, weight: Tensor, first_row: int) -> Tensor:
    return pooling.weighted_sums(weight, bags, first_row)


@torch.fx.wrap
def merge(bags: Bags, parts: Sequence[Tensor], sharding: str, mode: str, home: Tensor) -> Tensor:
    """Pool the ranks' sums, on the device of `home`."""
    sums = pooling.join([part.to(home.device) for part in parts], sharding)
    return pooling.finish(sums, bags.lengths, mode)


@torch.fx.wrap
def member(members: Members, name: str, traced: object) -> Any:
    """Reach a member whose name, such as "class" or "train", FX cannot write as an attribute.

    FX records a call only if it has a `traced` argument, and traces a graph again on loading it.
    """
    return members[name]
