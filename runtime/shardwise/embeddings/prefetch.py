"""Makes the optimiser's update of a large table on the CPU faster.

Optimisers apply a sparse gradient with `parameter.add_(gradient)`. Torch's kernel for that waits
for each row to arrive from memory in turn, which takes longer than all the rest of a step. The
kernel of `embedding_bag` prefetches, so reading the rows with it first puts them in the cache.
"""

from typing import Any

import torch
from torch import Tensor, nn

# A smaller table stays in the caches anyway.
_FROM_BYTES = 1 << 20
_BYTES_A_CHUNK = 1 << 19  # about one core's own cache


class PrefetchingParameter(nn.Parameter):
    """An ordinary parameter. `add_` makes the same additions in the same order, chunk by chunk."""

    def add_(self, other: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not self._worth_prefetching(other):
            return super().add_(other, *args, **kwargs)
        height = max(1, _BYTES_A_CHUNK // (self.shape[1] * self.element_size()))
        table, one_bag = self.detach(), torch.zeros(1, dtype=torch.int64, device="cpu")
        for ids, chunk in _chunks(other, height):
            torch.embedding_bag(table, ids, one_bag)
            super().add_(chunk, *args, **kwargs)
        return self

    def _worth_prefetching(self, other: object) -> bool:
        return (
            self.nbytes > _FROM_BYTES
            and not torch.is_grad_enabled()
            and isinstance(other, Tensor)
            and other.is_sparse
            and other.sparse_dim() == 1
            and other.shape == self.shape
            and self.is_cpu
            and other.is_cpu
        )


def _chunks(sparse: Tensor, height: int) -> list[tuple[Tensor, Tensor]]:
    """Sparse tensors of `height` rows that add up to this one, each after its ids.

    All are made before the first is added, as adding pushes this code out of the cache.
    """
    # These are torch's documented way to read a sparse tensor without coalescing it.
    indices, values = sparse._indices(), sparse._values()
    shape, coalesced = sparse.shape, sparse.is_coalesced()
    chunks = [
        torch.sparse_coo_tensor(ids, rows, shape, is_coalesced=coalesced, check_invariants=False)
        for ids, rows in zip(indices.split(height, dim=1), values.split(height), strict=True)
    ]
    return list(zip(indices[0].split(height), chunks, strict=True))


def table_parameter(values: Tensor, requires_grad: bool, sparse: bool) -> nn.Parameter:
    # A subclass would keep optimisers from their multi-tensor kernels on a GPU.
    kind = PrefetchingParameter if sparse and values.is_cpu else nn.Parameter
    return kind(values, requires_grad)
