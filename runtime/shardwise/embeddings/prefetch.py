"""Makes the optimiser's update of a large table on the CPU a few times faster.

Optimisers apply a sparse gradient with `parameter.add_(gradient)`. Torch's kernel for that waits
for each row to arrive from memory in turn, which takes longer than all the rest of a step. The
kernel of `embedding_bag` prefetches, so reading the rows with it first puts them in the cache.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_BYTES_A_CHUNK = 1 << 20  # about one core's own cache


class PrefetchingParameter(nn.Parameter):
    """An ordinary parameter. `add_` makes the same additions in the same order, chunk by chunk."""

    def add_(self, other: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not self._worth_prefetching(other):
            return super().add_(other, *args, **kwargs)
        rows = max(1, _BYTES_A_CHUNK // (self.shape[1] * self.element_size()))
        one_bag = torch.zeros(1, dtype=torch.int64, device="cpu")
        # These are torch's documented way to read a sparse tensor without coalescing it.
        indices, values = other._indices(), other._values()
        for ids, part in zip(indices.split(rows, dim=1), values.split(rows), strict=True):
            functional.embedding_bag(ids[0], self.detach(), one_bag, mode="sum")
            chunk = torch.sparse_coo_tensor(
                ids, part, self.shape, is_coalesced=other.is_coalesced(), check_invariants=False
            )
            super().add_(chunk, *args, **kwargs)
        return self

    def _worth_prefetching(self, other: object) -> bool:
        return (
            self.nbytes > _BYTES_A_CHUNK
            and not torch.is_grad_enabled()
            and isinstance(other, Tensor)
            and other.is_sparse
            and other.sparse_dim() == 1
            and other.shape == self.shape
            and self.is_cpu
            and other.is_cpu
        )


def table_parameter(values: Tensor, requires_grad: bool, sparse: bool) -> nn.Parameter:
    # A subclass would keep optimisers from their multi-tensor kernels on a GPU.
    kind = PrefetchingParameter if sparse and values.is_cpu else nn.Parameter
    return kind(values, requires_grad)
