"""Counts the bytes that each rank holds on its device.

sim charges each allocation as it is made. CUDA counts by process, so there a rank is charged with
the change in that count while its account was in use: thread ranks run one at a time.
"""

from collections.abc import Callable

import torch


class Account:
    """One rank's bytes on the device: now, and at most since the last reset."""

    def __init__(self) -> None:
        self.current = 0
        self.peak = 0
        self.cuda_bytes_charged = 0  # see `_cuda_counter`

    def reset_peak(self) -> None:
        self.peak = self.current

    def charge(self, nbytes: int) -> None:
        """Count an allocation, or a free if `nbytes` is negative."""
        # No lock: a free comes from a finaliser, which may interrupt the thread that holds it.
        self.current += nbytes
        if self.current > self.peak:
            self.peak = self.current


def _no_account() -> Account | None:
    return None


_find_account: Callable[[], Account | None] = _no_account
_outside_ranks = Account()
_cuda_counts_by_rank = False


def count_cuda_by_rank() -> None:
    """Virtual GPUs keep each thread rank's figures apart, so a handover has nothing to settle."""
    global _cuda_counts_by_rank
    _cuda_counts_by_rank = True


def _cuda_counter() -> Account:
    """The account that knows how much of CUDA's present count has been charged to anyone."""
    return account_in_use() if _cuda_counts_by_rank else _outside_ranks


def charge_to(find_account: Callable[[], Account | None]) -> None:
    """Charge each new allocation to the running rank's account, which `find_account` gives.

    On sim, a free is credited to the account that was charged.
    """
    global _find_account
    end_turn()
    _find_account = find_account


def account_in_use() -> Account:
    return _find_account() or _outside_ranks


def end_turn() -> None:
    """Bring the account in use up to date, before another takes its place."""
    if torch.cuda.is_initialized() and not _cuda_counts_by_rank:
        settle_cuda(account_in_use())


def unsettled_cuda_bytes() -> tuple[int, int]:
    """How far CUDA's count has moved since it was last settled: by now, and at its highest."""
    gpus = range(torch.cuda.device_count())
    now = sum(torch.cuda.memory_allocated(gpu) for gpu in gpus)
    highest = sum(torch.cuda.max_memory_allocated(gpu) for gpu in gpus)
    charged = _cuda_counter().cuda_bytes_charged
    return now - charged, highest - charged


def settle_cuda(account: Account) -> None:
    """Charge `account` with what is unsettled, and start CUDA's peak afresh."""
    change, highest = unsettled_cuda_bytes()
    account.charge(highest)
    account.charge(change - highest)
    _cuda_counter().cuda_bytes_charged += change
    for gpu in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(gpu)
