"""Memory for large tables and their gradients."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

# Two huge pages, so that at least one lies wholly within the tensor.
_LARGE_BYTES = 1 << 22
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
