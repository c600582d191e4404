"""The session of the process of rank 0: the one that runs the tests and writes the reports."""

import itertools
import secrets
import sys
from collections.abc import Generator
from contextlib import suppress

import pytest

from rankwise.launch.attached import meeting
from rankwise.launch.attached.hub import Hub
from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.attached.spread_crew import SpreadCrew
from rankwise.plugin import options, pytest_internals
from rankwise.plugin.attach.agreement import Manifests, find_disagreement, name_processes
from rankwise.plugin.attach.attached_session import AttachedSession, Greeting
from rankwise.plugin.pytest_process.session import RankedSession
from rankwise.plugin.pytest_process.sources import LocalSource
from rankwise.rank.messages import Layout
from rankwise.verdict.text import name_ranks


class _SpreadSource:
    """A `Source` whose crews have one rank in each launched process."""

    def __init__(self, hub: Hub, local: LocalSource, no_shared_folder: str) -> None:
        self.no_shared_folder = no_shared_folder
        self._hub, self._local = hub, local
        self._serials = itertools.count()

    def start_crew(self, layout: Layout, item: pytest.Item) -> SpreadCrew:
        seed = item.config.stash[options.KEY].seed
        return SpreadCrew(self._hub, next(self._serials), layout, str(item.path), seed)

    @property
    def why_not_forked(self) -> str:
        return self._local.why_not_forked

    def close(self) -> None:
        """The template is closed by the plugin that forked it."""


class Leader(AttachedSession):
    """Meets the other processes, runs the session with their ranks, and dismisses them."""

    def __init__(self, config: pytest.Config, process: LaunchedProcess, refusal: str) -> None:
        super().__init__(config, process, refusal)
        self._hub: Hub | None = None  # and it stays None in the ranks, which were forked before
        self._note = ""
        config.add_cleanup(self._leave)

    def pytest_report_header(self) -> str:
        noun = "process" if self.process.size == 1 else "processes"
        return f"rankwise: attached to {self.process.size} {noun} that torchrun launched"

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self.fork_template(session)
        try:
            hub = self._meet()
            no_shared_folder = self._why_no_shared_folder(self._compare(hub))
            if self.source is None:
                return (yield)
            with RankedSession(session, _SpreadSource(hub, self.source, no_shared_folder)):
                result = yield
            hub.check()
            return result
        except (pytest.UsageError, KeyboardInterrupt) as error:
            self._note = str(error)
            raise
        finally:
            if self.source:
                self.source.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        if self._hub:
            self._hub.check()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Generator[None]:
        """The others finish first: a report that some plugin writes there is then overwritten."""
        if self.meeting_is_due:
            with suppress(pytest.UsageError):
                self._meet()
        if self._hub:
            self._hub.dismiss(int(exitstatus))
        return (yield)

    def _meet(self) -> Hub:
        self.meeting_is_due = False
        process, seconds = self.process, self.seconds_to_meet
        try:
            joined = meeting.gather(process, meeting.open_store(process, seconds), seconds)
        except meeting.NoMeeting as error:
            raise pytest.UsageError(str(error)) from None
        self._hub = Hub(process, self, joined)
        absent = set(range(1, process.size)) - joined.keys()
        if absent:
            raise pytest.UsageError(
                f"{name_ranks(absent)} did not join rank 0 in {seconds:g} s. Run the same command "
                "on every machine, and look at their output. If they are only slow to collect, "
                "raise --rank-timeout."
            )
        return self._hub

    def _compare(self, hub: Hub) -> Manifests:
        config = self.config
        base = pytest_internals.base_temp(config) if self.source else None
        marker = base and base / f".rankwise-{secrets.token_hex(8)}"
        if marker:
            marker.touch()
        try:
            manifests = hub.greet(Greeting(config.rootpath, marker))
        finally:
            if marker:
                marker.unlink(missing_ok=True)
        narrowed = any(config.getoption(name, False) for name in ("lf", "stepwise"))
        disagreement = find_disagreement(manifests, narrowed)
        if disagreement:
            raise pytest.UsageError(disagreement)
        return manifests

    def _why_no_shared_folder(self, manifests: Manifests) -> str:
        given = self.config.getoption("basetemp", None)
        blind = [process for process, manifest in manifests.items() if not manifest.sees_folder]
        if not blind and (given or self.process.one_machine):
            return ""
        fault = f"{given} is not shared with {name_processes(blind)}" if given else "none was given"
        return (
            f"shared_tmp_path needs a --basetemp that the machines share, and {fault}. Name a "
            "folder that every machine has at the same path. Rank 0 empties it at the start."
        )

    def _leave(self) -> None:
        """It runs after every plugin's last hook, so the reports are written and the code final."""
        if self._hub is None or self.session is None:
            return
        with suppress(OSError, ValueError):  # nobody reads the terminal any more
            sys.stdout.flush()
        code = int(self.session.exitstatus)
        closing = f"the session ended with exit code {code}. Its report is with {self.process}."
        self._hub.leave(code, f"{self._note}\n{closing}".lstrip())
