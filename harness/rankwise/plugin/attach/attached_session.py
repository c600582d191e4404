"""What the session of every launched process does, whatever its rank."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.template import Template
from rankwise.plugin import options, pytest_internals
from rankwise.plugin.attach.agreement import Manifest
from rankwise.plugin.planning import plan_of
from rankwise.plugin.pytest_process import reproduce
from rankwise.plugin.pytest_process.sources import LocalSource
from rankwise.plugin.rank_process.clean import clean_command
from rankwise.plugin.tasks import Address, LeaveScopes, RunItem, address_of
from rankwise.support import Unsupported, relying_on

_LEAST_SECONDS_TO_MEET = 120.0


class Greeting(NamedTuple):
    """What rank 0 tells every process before they compare their sessions."""

    root: Path
    marker: Path | None  # a file in its temporary folder


class AttachedSession:
    """A pytest plugin in a launched process, and the `Agent` of its relay."""

    def __init__(self, config: pytest.Config, process: LaunchedProcess, refusal: str) -> None:
        self.config, self.process, self.refusal = config, process, refusal
        self.session: pytest.Session | None = None
        self.source: LocalSource | None = None
        self.seconds_to_meet = max(config.stash[options.KEY].timeout, _LEAST_SECONDS_TO_MEET)
        self.meeting_is_due = True
        self._errors: dict[str, str] = {}
        self._their_root = config.rootpath
        self._sees_folder = True

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError as error:
            self.refusal = self.refusal or "\n".join(map(str, error.args))
            return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors[report.nodeid] = report.longreprtext

    def pytest_internalerror(self, excrepr: object) -> None:
        self.refusal = str(excrepr)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.refusal = excinfo.exconly()
        if excinfo.errisinstance(KeyboardInterrupt):
            self.meeting_is_due = False  # the user is not to wait for the other machines

    def fork_template(self, session: pytest.Session) -> None:
        """It comes before the meeting, whose threads and connections no rank may inherit."""
        ranked = next(filter(plan_of, session.items), None)
        if ranked is None or self.refusal or self.config.option.collectonly:
            return
        try:
            with relying_on("pytest", "ranked tests"):
                pytest_internals.require(ranked)
        except Unsupported as error:
            self.refusal = str(error)
            return
        self.source = LocalSource(session)

    @property
    def template(self) -> Template:
        if self.source is None:
            raise LookupError("this process has no ranked test to run")
        return self.source.launcher.template

    def greet(self, greeting: Any) -> Manifest:
        self._their_root = greeting.root
        self._sees_folder = greeting.marker is not None and os.path.exists(greeting.marker)
        items = getattr(self.session, "items", ())  # before pytest 8, only collecting sets it
        tests = frozenset(
            "::".join((os.path.relpath(path, self.config.rootpath), *names))
            for path, *names in map(address_of, items)
        )
        settings = tuple(self._settings())
        return Manifest(self.refusal, settings, tests, self._errors, self._sees_folder)

    def command_for(self, file: str) -> Sequence[str]:
        return clean_command(self.config, Path(self._here((file,))[0]))

    def localise(self, task: object) -> object:
        if isinstance(task, RunItem | LeaveScopes) and task.keep_for:
            task = replace(task, keep_for=self._here(task.keep_for))
        if isinstance(task, RunItem):
            folder = task.folder
            if folder and not self._sees_folder:
                base = pytest_internals.base_temp(self.config)
                folder = base and base / folder.name
            task = replace(task, item=self._here(task.item), folder=folder)
        return task

    def _here(self, address: Address) -> Address:
        """Machines may keep the project at different paths."""
        inside = os.path.relpath(address[0], self._their_root)
        return os.path.normpath(self.config.rootpath / inside), *address[1:]

    def _settings(self) -> Iterator[str]:
        """All that may change what a test does. How rank 0 reports is its own affair."""
        with suppress(metadata.PackageNotFoundError):
            yield f"rankwise=={metadata.version('rankwise')}"
        chosen = self.config.stash[options.KEY]
        for name, option in options.OPTIONS.items():
            value = getattr(chosen, name)
            if not option.shared or value is None or value is False:
                continue
            yield option.flag if value is True else f"{option.flag}={_as_typed(value)}"
        root = str(self.config.rootpath)
        yield from sorted(word.replace(root, ".") for word in reproduce.other_options(self.config))


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
