"""The exception that stands for a verdict."""

from collections.abc import Sequence
from typing import Any

from rankwise.verdict.injected import Target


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


class FailureAtPoint(RankFailure):
    """A script failed over an injected fault, which the command's `reproduce:` must name."""

    def __init__(self, report: str, kind: str, blamed: Sequence[int], target: Target) -> None:
        super().__init__(report, kind, blamed)
        self.target = target

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.kind, self.blamed, self.target)
