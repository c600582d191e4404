"""The session of a launched process other than that of rank 0. It runs no test itself."""

import os
import sys
from collections.abc import Generator

import pytest

from rankwise.launch.attached import meeting
from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.attached.orders import Exit
from rankwise.launch.attached.spoke import Spoke
from rankwise.plugin import pytest_internals
from rankwise.plugin.attach.attached_session import AttachedSession

# With these it would write or clear files that are rank 0's, or pick tests by a cache of its own.
_NEUTRAL = {
    **dict.fromkeys(("xmlpath", "basetemp", "pastebin")),
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset"), False),
    "log_file": os.devnull,
}
_CACHE_PLUGINS = ("lfplugin", "lfplugin-collwrapper", "nfplugin")


class Follower(AttachedSession):
    """Collects, lends rank 0 a rank for each test, and exits with the code of rank 0."""

    def __init__(self, config: pytest.Config, process: LaunchedProcess, refusal: str) -> None:
        super().__init__(config, process, refusal)
        self._spoke: Spoke | None = None
        self._farewell: Exit | None = None
        self._reporter: object = None
        self._nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 - closed in _leave
        for name, value in _NEUTRAL.items():
            setattr(config.option, name, value)
        for name in _CACHE_PLUGINS:
            config.pluginmanager.set_blocked(name)
        config.add_cleanup(self._leave)

    def pytest_plugin_registered(self, plugin: object) -> None:
        """The terminal is silenced, not removed, as assertions and other plugins rely on it."""
        plugins = self.config.pluginmanager
        if plugin is plugins.get_plugin("terminalreporter") and plugin is not self._reporter:
            self._reporter = pytest_internals.terminal_reporter(self.config, self._nowhere)
            plugins.unregister(plugin)
            plugins.register(self._reporter, "terminalreporter")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self.fork_template(session)
        # Raised, so that plugins that report at the end of the loop, as pytest-cov does, do not.
        pytest.exit("rank 0 has ended the session", self._serve())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        if self.meeting_is_due:
            self._serve()
        return (yield)

    def pytest_internalerror(self, excrepr: object) -> None:
        super().pytest_internalerror(excrepr)
        print(f"rankwise: {self.process}: {excrepr}", file=sys.stderr)

    def _serve(self) -> int:
        self.meeting_is_due = False
        process, seconds = self.process, self.seconds_to_meet
        gone = "lost the process of rank 0 before the end of the session."
        try:
            connection = meeting.join(process, meeting.open_store(process, seconds), seconds)
            self._spoke = Spoke(process, self, connection, Exit(pytest.ExitCode.INTERRUPTED, gone))
            return self._spoke.serve()
        except meeting.NoMeeting as error:
            print(f"ERROR: {error}", file=sys.stderr)
            self._farewell = Exit(pytest.ExitCode.USAGE_ERROR, "")
            return self._farewell.code
        finally:
            if self.source:
                self.source.close()

    def _leave(self) -> None:
        """It runs after every plugin's last hook, and before pytest reads the exit status."""
        farewell = self._spoke.leave() if self._spoke else self._farewell
        self._nowhere.close()
        if farewell is None or self.session is None:
            return
        self.session.exitstatus = farewell.code
        if farewell.note and self.process.local_rank == 0:
            print(f"rankwise: {farewell.note}", file=sys.stderr)
