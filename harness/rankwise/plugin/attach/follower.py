"""The session of a launched process other than that of rank 0. It runs no test itself."""

import os
import sys
from collections.abc import Generator

import pytest

from rankwise.launch.attached import meeting
from rankwise.launch.attached.orders import Exit
from rankwise.launch.attached.seat import Seat
from rankwise.launch.attached.spoke import Spoke
from rankwise.plugin.attach.member import Member

# With these it would write or clear files that are rank 0's, or pick tests by a cache of its own.
_NEUTRAL = {
    **dict.fromkeys(("xmlpath", "basetemp", "pastebin")),
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset"), False),
    "log_file": os.devnull,
}
_CACHE_PLUGINS = ("lfplugin", "lfplugin-collwrapper", "nfplugin")


class Follower(Member):
    def __init__(self, config: pytest.Config, seat: Seat, refusal: str) -> None:
        super().__init__(config, seat, refusal)
        self._spoke: Spoke | None = None
        self._farewell: Exit | None = None
        self._reporter: pytest.TerminalReporter | None = None
        self._nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115 - closed in _leave
        vars(config.option).update(_NEUTRAL)
        for name in _CACHE_PLUGINS:
            config.pluginmanager.set_blocked(name)
        config.add_cleanup(self._leave)

    def pytest_plugin_registered(self, plugin: object, plugin_name: str) -> None:
        """The terminal is silenced, not removed, as assertions and other plugins rely on it."""
        if plugin_name == "terminalreporter" and plugin is not self._reporter:
            self._reporter = pytest.TerminalReporter(self.config, self._nowhere)
            self.config.pluginmanager.unregister(plugin)
            self.config.pluginmanager.register(self._reporter, plugin_name)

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
        print(f"rankwise: {self.seat}: {excrepr}", file=sys.stderr)

    def _serve(self) -> int:
        self.meeting_is_due = False
        seat, seconds = self.seat, self.seconds_to_meet
        gone = "lost the process of rank 0 before the end of the session."
        try:
            connection = meeting.join(seat, meeting.open_store(seat, seconds), seconds)
            self._spoke = Spoke(seat, self, connection, Exit(pytest.ExitCode.INTERRUPTED, gone))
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
        if farewell.note and self.seat.local_rank == 0:
            print(f"rankwise: {farewell.note}", file=sys.stderr)
