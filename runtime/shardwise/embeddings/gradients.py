"""The derivatives of `weighted_sums` on one shard. `grad` has a row for each bag."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.embeddings.pooling import Bags


def table_gradient(
    shape: tuple[int, int],
    bags: Bags | None,
    grad: Tensor,
    runs: Sequence[tuple[bool, int]],
    sparse: bool,
) -> Tensor:
    """The shard's gradient. `runs` cuts the ids into stretches, and says which of them count.

    An empty shard, which has no `bags`, gets an empty gradient, so that the optimiser keeps the
    same state on every rank.
    """
    if bags is None:
        ids, rows = grad.new_empty(0, dtype=torch.int64), grad
    else:
        ids, rows = bags.ids, _for_each_id(bags, grad)
        if bags.weights is not None:
            rows *= bags.weights.unsqueeze(1)
        if not all(kept for kept, _ in runs):
            keep = torch.cat([ids.new_full((n,), kept, dtype=torch.bool) for kept, n in runs])
            ids, rows = ids[keep], rows[keep]
    if sparse:
        return torch.sparse_coo_tensor(ids.unsqueeze(0), rows, shape, check_invariants=False)
    return grad.new_zeros(shape).index_add_(0, ids, rows)


def id_weight_gradient(shard: Tensor, bags: Bags, grad: Tensor) -> Tensor:
    return shard.index_select(0, bags.ids).mul_(_for_each_id(bags, grad)).sum(1)


def _for_each_id(bags: Bags, grad: Tensor) -> Tensor:
    return grad.index_select(0, torch.repeat_interleave(bags.lengths, output_size=len(bags.ids)))
