"""Where a session's ranks come from: fresh for each test, or with `--rank-reuse`, kept."""

import os
from dataclasses import dataclass, field
from typing import Protocol

import pytest

from rankwise.launch.crew import Crew
from rankwise.launch.launcher import Launcher, uses_gpus
from rankwise.launch.output import Captured, Output
from rankwise.launch.supervisor import Supervisor
from rankwise.launch.template import Template
from rankwise.plugin import once, options
from rankwise.plugin.collection import plan_of
from rankwise.plugin.rank_process.clean import clean_command
from rankwise.plugin.rank_process.item_runner import ItemRunner
from rankwise.plugin.tasks import LeaveScopes, address_of
from rankwise.rank.messages import Job, Layout
from rankwise.verdict.verdicts import Verdict


class Source(Protocol):
    """Starts ranks for a session."""

    no_shared_folder: str  # why its ranks cannot share a folder; empty if they can

    def start_crew(self, layout: Layout, item: pytest.Item) -> Crew: ...

    @property
    def why_not_forked(self) -> str:
        """Why ranks are clean interpreters; empty if they are forked."""

    def close(self) -> None: ...


class LocalSource:
    no_shared_folder = ""

    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        environment, command = dict(os.environ), clean_command(session.config)
        # A replacement cannot be forked from here, as this process will have run tests by then.
        self.launcher = Launcher(
            lambda: Template.spawn(command, env=environment), Template.fork(ItemRunner(session))
        )

    def start_crew(self, layout: Layout, item: pytest.Item) -> Crew:
        return self.launcher.start_crew(layout, clean_command(self._config, item.path))

    @property
    def why_not_forked(self) -> str:
        return self.launcher.why_not_forked

    def close(self) -> None:
        self.launcher.close()


@dataclass(eq=False)
class Hire:
    """A crew, and what it remembers of the tests that it has run."""

    crew: Crew
    tests: int = 0
    scopes: list[object] = field(default_factory=list)  # the nodes whose fixtures it holds
    values: dict[once.Key, bytes] = field(default_factory=dict)


class Crews:
    def __init__(self, source: Source, config: pytest.Config) -> None:
        self.source = source
        self._options = config.stash[options.KEY]
        self._idle: dict[Layout, Hire] = {}

    def take(self, layout: Layout, item: pytest.Item, wide: dict[once.Key, bytes]) -> Hire:
        hire = self._idle.pop(layout, None)
        if hire:
            stale = any(hire.values.get(key, value) != value for key, value in wide.items())
            if stale or not hire.crew.intact:
                self.dismiss(hire, None)
                hire = None
        hire = hire or Hire(self.source.start_crew(layout, item))
        hire.values.update(wide)
        return hire

    def keep(self, hire: Hire, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hire.tests += 1
        hire.scopes = _shared_scopes(list(item.listchain()[:-1]), nextitem)
        self._idle[hire.crew.layout] = hire

    def move_on(self, nextitem: pytest.Item | None, output: Output) -> list[tuple[Layout, Verdict]]:
        """End the scopes that the next item is not in, on every kept crew. Returns any faults."""
        faults: list[tuple[Layout, object]] = []
        for layout, hire in list(self._idle.items()):
            scopes = _shared_scopes(hire.scopes, nextitem)
            if self._must_go(hire, scopes, nextitem):
                faults.append((layout, self.dismiss(self._idle.pop(layout), output)))
            elif scopes != hire.scopes:
                hire.scopes = scopes
                supervisor = self._leave_scopes(hire, nextitem, output)
                if not supervisor.reusable:
                    self._idle.pop(layout).crew.end()
                faults.append((layout, supervisor.ruling))
        return [(layout, fault) for layout, fault in faults if isinstance(fault, Verdict)]

    def dismiss(self, hire: Hire, output: Output | None) -> Verdict | None:
        """End a crew that is between tests, after it has torn down its wider fixtures."""
        try:
            if not hire.crew.intact:
                return None
            ruling = self._leave_scopes(hire, None, output).ruling
            return ruling if isinstance(ruling, Verdict) else None
        finally:
            hire.crew.end()

    def close(self) -> None:
        try:
            while self._idle:
                self._idle.popitem()[1].crew.end()
        finally:
            self.source.close()

    def _must_go(self, hire: Hire, scopes: list[object], nextitem: pytest.Item | None) -> bool:
        if nextitem is None:
            return True
        layout, plan = hire.crew.layout, plan_of(nextitem)
        wanted = plan is not None and (plan.size, plan.backend, plan.device) == layout[:3]
        if self.source.why_not_forked and not any(isinstance(node, pytest.File) for node in scopes):
            return True  # a clean interpreter has collected only the file that is now over
        crowded = sum(each.size for each in self._idle if not each.backend.shares_process)
        return not wanted and (uses_gpus(layout) or crowded > self._options.most_processes)

    def _leave_scopes(
        self, hire: Hire, nextitem: pytest.Item | None, output: Output | None
    ) -> Supervisor:
        task = LeaveScopes(address_of(nextitem) if nextitem else None)
        job = Job(task, self._options.seed)
        supervisor = Supervisor(hire.crew, job, self._options.timeout, True, output or Captured())
        supervisor.await_ruling()
        return supervisor


def _shared_scopes(scopes: list[object], nextitem: pytest.Item | None) -> list[object]:
    wanted = nextitem.listchain() if nextitem else []
    return [node for node in scopes if node in wanted]
