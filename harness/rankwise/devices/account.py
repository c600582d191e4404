"""Counts the bytes that each rank holds on its device.

sim charges each allocation as it is made. CUDA counts by process, so there a rank is charged with
the change in that count while its account was in use: thread ranks run one at a time.
"""

import torch


class Account:
    """One rank's bytes on the device: now, and at most since the last reset."""

    def __init__(self) -> None:
        self.current = 0
        self.peak = 0

    def reset_peak(self) -> None:
        self.peak = self.current

    def charge(self, nbytes: int) -> None:
        """Count an allocation, or a free if `nbytes` is negative."""
        # No lock: a free comes from a finaliser, which may interrupt the thread that holds it.
        self.current += nbytes
        if self.current > self.peak:
            self.peak = self.current


_in_use = Account()
_cuda_bytes_charged = 0


def use_account(account: Account) -> None:
    """Charge new allocations to `account`. On sim, a free is credited to whichever was charged."""
    global _in_use
    if torch.cuda.is_initialized():
        settle_cuda(_in_use)
    _in_use = account


def account_in_use() -> Account:
    return _in_use


def unsettled_cuda_bytes() -> tuple[int, int]:
    """How far CUDA's count has moved since it was last settled: by now, and at its highest."""
    gpus = range(torch.cuda.device_count())
    now = sum(torch.cuda.memory_allocated(gpu) for gpu in gpus)
    highest = sum(torch.cuda.max_memory_allocated(gpu) for gpu in gpus)
    return now - _cuda_bytes_charged, highest - _cuda_bytes_charged


def settle_cuda(account: Account) -> None:
    """Charge `account` with what is unsettled, and start CUDA's peak afresh."""
    global _cuda_bytes_charged
    change, highest = unsettled_cuda_bytes()
    account.charge(highest)
    account.charge(change - highest)
    _cuda_bytes_charged += change
    for gpu in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(gpu)
