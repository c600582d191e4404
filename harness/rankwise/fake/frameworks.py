"""Where frameworks keep "which rank am I" once for the process. Each thread rank gets its own.

Shared, it is wrong in silence: accelerate would give every rank the rows of the first.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

from rankwise.fake.scheduler import DRIVER
from rankwise.patching import patch


class _Place(NamedTuple):
    """An attribute of a class or function. `fresh` gives its value in a process of that rank."""

    module: str
    holder: str
    attribute: str
    fresh: Callable[[int], object]


_PLACES = (
    *(
        _Place("accelerate.state", holder, "_shared_state", lambda rank: {})
        for holder in ("PartialState", "AcceleratorState", "GradientState")
    ),
    _Place("lightning_utilities.core.rank_zero", "rank_zero_only", "rank", lambda rank: rank),
)
_ABSENT = object()


class Frameworks:
    """A `RankState`. A framework may be imported at any time, so each handover looks for it."""

    def __init__(self) -> None:
        self._saved: dict[tuple[_Place, int], object] = {}

    def leave(self, rank: int) -> None:
        for place, holder in _loaded():
            self._saved[place, rank] = getattr(holder, place.attribute)

    def enter(self, rank: int) -> None:
        if not self._saved:
            return
        for place, holder in _loaded():
            value = self._saved.get((place, rank), _ABSENT)
            if value is _ABSENT:
                value = place.fresh(0 if rank == DRIVER else rank)
            patch(holder, place.attribute, value, reason="each thread rank has its own")


def _loaded() -> list[tuple[_Place, object]]:
    imported = [place for place in _PLACES if place.module in sys.modules]
    holders = [
        (place, getattr(sys.modules[place.module], place.holder, None)) for place in imported
    ]
    return [(place, holder) for place, holder in holders if hasattr(holder, place.attribute)]
