"""The key-value store of thread ranks. Every access may hand over, and a wait always can."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from rankwise.fake import internals
from rankwise.fake.scheduler import Scheduler
from rankwise.fake.sleep import poll_failed


class Table:
    """What the ranks' stores share: the values, and the ranks that wait for each key."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self.waiters: defaultdict[str, list[int]] = defaultdict(list)


def _encoded(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class ThreadStore(dist.Store):
    """One rank's connection to a table, with its own timeout."""

    timeout: timedelta  # inherited, but missing from torch's stubs

    def __init__(self, scheduler: Scheduler, table: Table) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._table = table
        self._clones: list[ThreadStore] = []
        self.set_timeout(dist.constants.default_pg_timeout)

    @internals.untraced
    def set(self, key: str, value: str | bytes) -> None:
        self._scheduler.offer()
        self._write(key, _encoded(value))

    @internals.untraced
    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._table.values[key]

    @internals.untraced
    def add(self, key: str, value: int) -> int:
        self._scheduler.offer()
        total = int(self._table.values.get(key, b"0")) + value
        self._write(key, str(total).encode())
        return total

    @internals.untraced
    def append(self, key: str, value: str | bytes) -> None:
        self._scheduler.offer()
        self._write(key, self._table.values.get(key, b"") + _encoded(value))

    @internals.untraced
    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        self._scheduler.offer()
        expected = _encoded(expected_value)
        if self._table.values.get(key, b"") == expected:
            self._write(key, _encoded(desired_value))
        return self._table.values.get(key, expected)

    @internals.untraced
    def delete_key(self, key: str) -> bool:
        self._scheduler.offer()
        return self._table.values.pop(key, None) is not None

    @internals.untraced
    def check(self, keys: Sequence[str]) -> bool:
        self._scheduler.offer()
        found = all(key in self._table.values for key in keys)
        if not found:
            poll_failed(self._scheduler)
        return found

    @internals.untraced
    def num_keys(self) -> int:
        self._scheduler.offer()
        return len(self._table.values)

    @internals.untraced
    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._scheduler.offer()
        table = self._table
        rank = self._scheduler.rank()

        def present() -> bool:
            for key in keys:
                if key not in table.values:
                    table.waiters[key].append(rank)
                    return False
            return True

        limit = internals.seconds(self.timeout if timeout is None else timeout)
        if not self._scheduler.block(present, limit):
            missing = ", ".join(key for key in keys if key not in table.values)
            raise dist.DistStoreError(f"wait timeout after {limit:g} s, keys: {missing}")

    # A PrefixStore calls these by their names in C++.
    deleteKey, getNumKeys = delete_key, num_keys

    def clone(self) -> "ThreadStore":
        # Torch holds only the C++ half of a store that is written in Python.
        clone = ThreadStore(self._scheduler, self._table)
        self._clones.append(clone)
        return clone

    def _write(self, key: str, value: bytes) -> None:
        self._table.values[key] = value
        for rank in self._table.waiters.pop(key, ()):
            self._scheduler.wake(rank)
