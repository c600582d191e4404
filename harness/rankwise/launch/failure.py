"""The exception that stands for a verdict."""

from collections.abc import Sequence
from typing import Any


class RankFailure(Exception):
    """Some rank failed. The text is the full report.

    `kind` is "error", "crash", "mismatch", "deadlock", "race" or "timeout". `blamed` lists the
    ranks at fault, in order.
    """

    def __init__(self, report: str, kind: str, blamed: Sequence[int]) -> None:
        super().__init__(report)
        self.kind = kind
        self.blamed = tuple(blamed)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.kind, self.blamed)
