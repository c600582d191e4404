"""Memory for large tables and their gradients."""

import ctypes
import mmap
import sys
import weakref
from collections import deque

import torch
from torch import Tensor

# Two huge pages, so that at least one lies wholly within the tensor.
_LARGE_BYTES = 1 << 22
_KEPT_FROM_BYTES = 1 << 18
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def empty_rows(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but a large tensor on the CPU asks Linux for huge pages, as numpy's do.

    In small pages, nearly every row that is looked up misses the TLB, and a new gradient takes a
    page fault for every few rows.
    """
    rows = torch.empty(shape, dtype=dtype, device=device)
    if _LIBC is not None and rows.is_cpu and rows.nbytes >= _LARGE_BYTES:
        skipped = -rows.data_ptr() % mmap.PAGESIZE
        start, length = rows.data_ptr() + skipped, rows.nbytes - skipped
        # It is advice: where the kernel declines, the memory is as good as before.
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return rows


class GradientMemory:
    """Lends out the memory of one table's sparse gradient, and gets it back when that is freed.

    The C library would return it to the system after each step. Faulting it in again can take a
    third of the next step.
    """

    def __init__(self) -> None:
        self._spare: deque[Tensor] = deque(maxlen=1)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GradientMemory, ()

    def rows(self, shape: tuple[int, int], like: Tensor) -> Tensor:
        size = shape[0] * shape[1] * like.element_size()
        if not like.is_cpu or size < _KEPT_FROM_BYTES:
            return like.new_empty(shape)
        block = self._spare.pop() if self._spare else None
        if block is None or not size <= block.nbytes <= 2 * size:
            roomy = size + size // 8  # the next batch may have more ids
            block = empty_rows((1, roomy), torch.uint8, like.device)
        # Torch holds this array for as long as any tensor uses the memory.
        loan = block.numpy()[0, :size]
        weakref.finalize(loan, self._spare.append, block)
        return torch.frombuffer(loan, dtype=like.dtype).view(shape)
