"""A clean interpreter that collects the session's tests again.

It becomes the template when the first one has died, and a rank process where forking is unsafe.
"""

import json
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from rankwise.launch.forking import python_command
from rankwise.plugin import named_ids, pytest_internals
from rankwise.plugin.other_plugins.drawn_options import drawn_options

# Set as the session has them, these would start workers, select by the cache, or touch its files.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("numprocesses", "xmlpath", "basetemp", "log_file", "debug", "pastebin")),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "cacheclear", "stepwise", "usepdb"), False),
    "dist": "no",
    "tx": [],
    "cov_append": True,
    "continue_on_collection_errors": True,
}


def clean_command(config: pytest.Config, only: Path | None = None) -> list[str]:
    """The command for `Template`, collecting one file or all that the session did."""
    invocation = config.invocation_params
    arguments = [*drawn_options(config), *map(str, invocation.args)]
    description = [str(invocation.dir), arguments, only and str(only)]
    return python_command(__name__, json.dumps(description))


class _Takeover:
    """A pytest plugin that lets pytest collect, and then serves as `role` in place of its loop."""

    __name__ = "rankwise-clean"

    def __init__(self, only: str | None, role: str, fds: list[int], stdout: int) -> None:
        self._only, self._role, self._fds, self._stdout = only, role, fds, stdout

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, object, object]:
        early_config.known_args_namespace.cov_append = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        named_ids.note_request(config)  # before the arguments and `--lf` are dropped
        for name, value in _NEUTRAL.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if self._only:
            config.args = [self._only]
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.__stderr__)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        # Only now, so that the project's conftest files run before torch is imported.
        from rankwise.launch.fork_server import serve_as
        from rankwise.plugin.rank_process.item_runner import ItemRunner

        pytest_internals.stop_capturing(session.config)
        sys.stdout.flush()
        os.dup2(self._stdout, 1)
        serve_as(self._role, ItemRunner(session), self._fds)


def main() -> None:
    description, role, *fds = sys.argv[1:]
    folder, arguments, only = json.loads(description)
    os.chdir(folder)
    stdout = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # pytest's header is not the rank's output
    takeover = _Takeover(only, role, [int(fd) for fd in fds], stdout)
    sys.exit(pytest.main(arguments, [takeover]))
