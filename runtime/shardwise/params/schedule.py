"""The order in which nested units run, so that each can start the next one's gather."""

from collections.abc import Sequence
from typing import Protocol

import torch

from shardwise.params.backward import Backward
from shardwise.params.forward import Forward


class Scheduled(Protocol):
    """What the schedule needs of a unit."""

    inner: Sequence["Scheduled"]  # the units that ran within it last time, in order

    def start(self) -> Forward | None:
        """Begin to fetch the unit's parameters, if there are any to fetch."""


class Schedule:
    """Shared by a unit and all those within it. It holds nothing between outermost forwards.

    The guess is that units run in the same order as last time. A wrong guess wastes one gather, on
    every rank alike.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._seen: list[Scheduled] = []
        self._on_course = True
        self._ahead: Forward | None = None
        self._kept: dict[Scheduled, Forward] = {}
        self._latest: Backward | None = None

    @property
    def running(self) -> bool:
        return self._depth > 0

    def enter(self) -> None:
        self._depth += 1

    def fetch(self, unit: Scheduled) -> Forward | None:
        """Wait for the unit's parameters, and start on those of the unit expected next."""
        position = len(self._seen)
        self._seen.append(unit)
        expected = self._seen[0].inner
        if position and not (position <= len(expected) and expected[position - 1] is unit):
            self._on_course = False
        forward = self._take_ahead(wanted=self._on_course) or self._reusable(unit) or unit.start()
        if forward is not None:
            forward.wait()
        if self._on_course and position < len(expected) and not self._reusable(expected[position]):
            self._ahead = expected[position].start()
        return forward

    def expect_backward(self, unit: Scheduled, forward: Forward) -> None:
        """Note a forward that has ended. Backward visits them in the opposite order."""
        if forward.state.bucket.options.frees_after_forward:
            forward.state.next, self._latest = self._latest, forward.state
        else:
            # A second call of the unit then needs no gather and no reduction of its own.
            self._kept[unit] = forward

    def leave(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            seen, self._seen = self._seen, []
            if seen:
                seen[0].inner = [unit for unit in seen[1:] if unit is not seen[0]]
            self._on_course, self._kept, self._latest = True, {}, None
            self._take_ahead(wanted=False)

    def _reusable(self, unit: Scheduled) -> Forward | None:
        forward = self._kept.get(unit)
        return forward if forward and torch.is_grad_enabled() and _is_current(forward) else None

    def _take_ahead(self, *, wanted: bool) -> Forward | None:
        forward, self._ahead = self._ahead, None
        if forward is None or (wanted and _is_current(forward)):
            return forward
        forward.state.full.forget()
        return None


def _is_current(forward: Forward) -> bool:
    """False if a parameter was frozen or thawed since the forward was made."""
    return forward.state.trainable == forward.state.bucket.trainable()
