"""Refuses syrupy's `snapshot` in a rank, and keeps syrupy from deleting what was not compared.

syrupy notes what a test used, and writes or deletes at the end of the session. A rank's notes
never get there, so its snapshots would count as unused.
"""

from collections.abc import Callable, Generator

import pytest

_REFUSAL = (
    "syrupy's `snapshot` does not work inside ranks. Compare what `rankwise.run` returns in an "
    "ordinary test, or use expecttest's inline snapshots. No snapshot is deleted in this session."
)


def refuse_in_rank(fixture: Callable[..., object]) -> None:
    if getattr(fixture, "__module__", None) == "syrupy" and fixture.__name__ == "snapshot":
        pytest.fail(_REFUSAL, pytrace=False)


class KeepSnapshots:
    """A pytest plugin. It goes by reports, as xdist's controller deletes but runs no test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._refused = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and _REFUSAL in report.longreprtext:
            self._refused = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        if self._refused:  # what ordinary tests have updated is queued, and is still written
            self._config.option.update_snapshots = False
        return (yield)
