"""Counts the bytes that each rank holds on the device."""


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


def use_account(account: Account) -> None:
    """Charge new allocations to `account`. A free is credited to the account that was charged."""
    global _in_use
    _in_use = account


def account_in_use() -> Account:
    return _in_use
