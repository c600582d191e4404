"""The derivatives of `weighted_sums` on one shard. `grad` has a row for each bag."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.embeddings.memory import GradientMemory, empty_rows
from shardwise.embeddings.pooling import Bags, stable_order

# Below this many ids, or rows, putting the ids in order costs more than it saves.
_ORDER_FROM = 4096
# As many blocks of rows as one pass of a radix sort tells apart.
_BLOCK_BITS = 8


def table_gradient(
    shape: tuple[int, int],
    bags: Bags | None,
    grad: Tensor,
    runs: Sequence[tuple[bool, int]],
    sparse: bool,
    memory: GradientMemory,
) -> Tensor:
    """The shard's gradient. `runs` cuts the ids into stretches, and says which of them count.

    An empty shard, which has no `bags`, gets an empty gradient, so that the optimiser keeps the
    same state on every rank.
    """
    if bags is None:
        ids, rows = grad.new_empty(0, dtype=torch.int64), grad
    else:
        ids, sources, weights = bags.ids, bags.bag_of_each_id(), bags.weights
        if not all(kept for kept, _ in runs):
            keep = torch.cat([ids.new_full((n,), kept, dtype=torch.bool) for kept, n in runs])
            ids, sources, weights = _pick(keep.nonzero().flatten(), ids, sources, weights)
        if sparse and ids.is_cpu and min(len(ids), shape[0]) >= _ORDER_FROM:
            ids, sources, weights = _pick(_by_address(ids, shape[0]), ids, sources, weights)
        size = len(ids), shape[1]
        rows = memory.rows(size, grad) if sparse else empty_rows(size, grad.dtype, grad.device)
        torch.index_select(grad, 0, sources, out=rows)
        if weights is not None:
            rows *= weights.unsqueeze(1)
    if sparse:
        return torch.sparse_coo_tensor(ids.unsqueeze(0), rows, shape, check_invariants=False)
    return grad.new_zeros(shape).index_add_(0, ids, rows)


def id_weight_gradient(shard: Tensor, bags: Bags, grad: Tensor) -> Tensor:
    return shard.index_select(0, bags.ids).mul_(grad.index_select(0, bags.bag_of_each_id())).sum(1)


def _by_address(ids: Tensor, rows: int) -> Tensor:
    """An order in which the optimiser passes once through the table, which memory serves faster.

    It is only roughly that of the ids. Equal ones keep theirs, and so add up to the same value.
    """
    shift = rows.bit_length() - _BLOCK_BITS
    return stable_order(ids >> shift, 1 << _BLOCK_BITS)


def _pick(
    places: Tensor, ids: Tensor, sources: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if weights is not None:
        weights = weights.index_select(0, places)
    return ids.index_select(0, places), sources.index_select(0, places), weights
