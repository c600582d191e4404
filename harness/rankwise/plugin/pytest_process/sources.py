"""Where a session's fresh ranks come from."""

import os
import re
from typing import Protocol

import pytest

from rankwise.launch.crew import Crew
from rankwise.launch.fork_server import Workload
from rankwise.launch.launcher import Launcher
from rankwise.launch.template import Template
from rankwise.plugin import options
from rankwise.plugin.planning import plan_of
from rankwise.plugin.rank_process.clean import clean_command
from rankwise.plugin.rank_process.item_runner import ItemRunner
from rankwise.rank.messages import Layout

_FEW_ITEMS = 4  # one test, at each of a few sizes
_SECONDS_TO_SPARE = 60  # a timeout that an import cannot come near, even on a busy machine
_USES_DYNAMO = re.compile(rb"optim|compile|DistributedDataParallel")


class Source(Protocol):
    """Starts ranks for a session."""

    no_shared_folder: str  # why its ranks cannot share a folder; empty if they can

    def start_crew(self, layout: Layout, item: pytest.Item) -> Crew: ...

    @property
    def why_not_forked(self) -> str:
        """Why ranks are clean interpreters; empty if they are forked."""

    def close(self) -> None: ...


class LocalSource:
    """A `Source` on this machine. Making one forks the template, so no test may have run."""

    no_shared_folder = ""

    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        environment, command = dict(os.environ), clean_command(session.config)
        workload = Workload(dynamo_pays(session), expected_forks(session))
        first = Template.fork(ItemRunner(session), workload)
        # A replacement cannot be forked from here, as this process will have run tests by then.
        self.launcher = Launcher(lambda: Template.spawn(command, env=environment), first)

    def start_crew(self, layout: Layout, item: pytest.Item) -> Crew:
        seed = self._config.stash[options.KEY].seed
        return self.launcher.start_crew(layout, clean_command(self._config, item.path), seed=seed)

    @property
    def why_not_forked(self) -> str:
        return self.launcher.why_not_forked

    def close(self) -> None:
        self.launcher.close()


def expected_forks(session: pytest.Session) -> int:
    """Roughly how many rank processes this pytest process will ask for."""
    config = session.config
    plans = filter(None, map(plan_of, session.items))
    layouts = [plan.layout for plan in plans if not plan.layout.spawned]
    crews = set(layouts) if config.stash[options.KEY].reuse else layouts
    workers: int = getattr(config, "workerinput", {}).get("workercount", 1)
    return sum(1 if crew.backend.shares_process else crew.size for crew in crews) // workers


def dynamo_pays(session: pytest.Session) -> bool:
    """Whether to import it before the first ranks, which takes half as long as torch itself.

    A wrong guess costs only time: those ranks import it themselves, as part of their test.
    """
    plans = {item: plan for item in session.items if (plan := plan_of(item))}
    if len(plans) > _FEW_ITEMS or any(plan.timeout < _SECONDS_TO_SPARE for plan in plans.values()):
        return True
    return any(
        item.path.is_file() and _USES_DYNAMO.search(item.path.read_bytes()) for item in plans
    )
