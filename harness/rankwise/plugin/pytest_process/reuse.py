"""Gives each attempt a crew: a fresh one, or with `--rank-reuse`, one that an earlier test left."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

from rankwise.launch.attempt import Attempt
from rankwise.launch.crew import Crew
from rankwise.launch.launcher import takes_lease
from rankwise.launch.options import Options
from rankwise.launch.outcome import Outcome
from rankwise.launch.output import Captured, Output
from rankwise.launch.supervisor import Audience
from rankwise.plugin import once
from rankwise.plugin.planning import plan_of
from rankwise.plugin.pytest_process.sources import Source
from rankwise.plugin.tasks import LeaveScopes, address_of
from rankwise.rank.messages import Job, Layout
from rankwise.verdict.verdicts import Verdict


@dataclass(eq=False)
class PooledCrew:
    """A crew, and what it still has of the tests that it has run."""

    crew: Crew
    tests: int = 0
    scopes: list[object] = field(default_factory=list)  # the nodes whose fixtures it holds
    values: dict[once.Key, bytes] = field(default_factory=dict)  # of the wider `once` fixtures


class IdleFault(NamedTuple):
    """What went wrong as a kept crew tore down its wider fixtures, between two tests."""

    layout: Layout
    verdict: Verdict


class CrewPool:
    """Keeps at most one idle crew of each layout."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        self._idle: dict[Layout, PooledCrew] = {}
        self._unreported: list[IdleFault] = []

    def take(self, layout: Layout, item: pytest.Item, wide: dict[once.Key, bytes]) -> PooledCrew:
        pooled = self._idle.pop(layout, None)
        if pooled and not _can_serve(pooled, wide):
            self._make_way(pooled)
            pooled = None
        if pooled is None:
            pooled = PooledCrew(self._source.start_crew(layout, item))
        pooled.values.update(wide)
        return pooled

    def take_fresh(self, layout: Layout, item: pytest.Item) -> PooledCrew:
        """New ranks, for one attempt alone. An idle crew stays, unless they need its GPUs."""
        if takes_lease(layout) and layout in self._idle:
            self._make_way(self._idle.pop(layout))
        return PooledCrew(self._source.start_crew(layout, item))

    def keep(self, pooled: PooledCrew, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        pooled.tests += 1
        pooled.scopes = _shared_scopes(item.listchain()[:-1], nextitem)
        self._idle[pooled.crew.layout] = pooled

    def dismiss(self, pooled: PooledCrew, output: Output) -> Verdict | None:
        """End a crew that is between tests, after it has torn down its wider fixtures."""
        if not pooled.crew.intact:
            pooled.crew.end()
            return None
        return self._leave_scopes(pooled, None, output).finish().verdict

    def move_on(self, nextitem: pytest.Item | None, output: Output) -> list[IdleFault]:
        """End the scopes that the next item is not in, on every idle crew."""
        faults, self._unreported = self._unreported, []
        for layout, pooled in list(self._idle.items()):
            scopes = _shared_scopes(pooled.scopes, nextitem)
            if self._must_go(layout, scopes, nextitem):
                verdict = self.dismiss(self._idle.pop(layout), output)
            elif scopes != pooled.scopes:
                pooled.scopes = scopes
                verdict = self._narrow(self._idle.pop(layout), nextitem, output)
            else:
                continue
            if verdict:
                faults.append(IdleFault(layout, verdict))
        return faults

    def close(self) -> None:
        while self._idle:
            _, pooled = self._idle.popitem()
            pooled.crew.end()

    def _make_way(self, pooled: PooledCrew) -> None:
        """Dismiss an idle crew as a test starts. Any fault in that is reported as the test ends."""
        verdict = self.dismiss(pooled, Captured())
        if verdict:
            self._unreported.append(IdleFault(pooled.crew.layout, verdict))

    def _must_go(self, layout: Layout, scopes: list[object], nextitem: pytest.Item | None) -> bool:
        if nextitem is None:
            return True
        file = nextitem.getparent(pytest.Module)
        if (layout.spawned or self._source.why_not_forked) and file not in scopes:
            return True  # a clean interpreter has collected only the file that is now over
        plan = plan_of(nextitem)
        if plan and plan.layout == layout:
            return False
        processes = sum(each.size for each in self._idle if not each.backend.shares_process)
        return takes_lease(layout) or processes > self._options.most_processes

    def _narrow(
        self, pooled: PooledCrew, nextitem: pytest.Item | None, output: Output
    ) -> Verdict | None:
        """Leave some scopes, and make the crew idle again if that went well."""

        def keep_if_reusable(outcome: Outcome) -> None:
            if outcome.reusable:
                self._idle[pooled.crew.layout] = pooled
            else:
                pooled.crew.end()

        return self._leave_scopes(pooled, nextitem, output).finish(keep_if_reusable).verdict

    def _leave_scopes(
        self, pooled: PooledCrew, nextitem: pytest.Item | None, output: Output
    ) -> Attempt:
        job = Job(LeaveScopes(address_of(nextitem) if nextitem else None), self._options.seed)
        return Attempt(pooled.crew, job, self._options.timeout, True, Audience(output))


def _can_serve(pooled: PooledCrew, wide: dict[once.Key, bytes]) -> bool:
    """Not if its fixtures were built on a `once` value that has since been replaced."""
    current = all(pooled.values.get(key, value) == value for key, value in wide.items())
    return current and pooled.crew.intact


def _shared_scopes(scopes: Sequence[object], nextitem: pytest.Item | None) -> list[object]:
    wanted = nextitem.listchain() if nextitem else []
    return [node for node in scopes if node in wanted]
