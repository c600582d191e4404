"""Remember how an op was computed for arguments like these."""

from collections.abc import Hashable
from typing import Generic, TypeVar

CAPACITY = 4096

Key = tuple[Hashable, ...]
# A plan names its grid, which holds the cache, so the cache cannot know the class of plans.
Entry = TypeVar("Entry")


class PlanCache(Generic[Entry]):
    """When full, it drops its oldest plan, so that a hit has no order to keep up."""

    def __init__(self) -> None:
        self.entries: dict[Key, Entry] = {}
        self.misses = 0
        # By the id of each op seen so far: whether its numbers are operands, which count by type.
        self.takes_scalars: dict[int, bool] = {}

    def add(self, key: Key, plan: Entry) -> None:
        if len(self.entries) >= CAPACITY:
            del self.entries[next(iter(self.entries))]
        self.entries[key] = plan
