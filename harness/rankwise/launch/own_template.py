"""The template that a process keeps for `run`. It is a clean interpreter, never a fork."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rankwise.launch.forking import python_command
from rankwise.launch.function_runner import Surroundings
from rankwise.launch.launcher import Launcher
from rankwise.launch.local_crew import LocalCrew
from rankwise.launch.settings import SettingError
from rankwise.launch.template import Template
from rankwise.rank.messages import Layout


class OwnTemplate:
    """Starts crews that run functions."""

    def __init__(self, virtual_gpus: int) -> None:
        if virtual_gpus:
            _build_virtual_gpus()
        self.lock = threading.Lock()
        self._command = python_command("rankwise.launch.function_runner", str(virtual_gpus))
        self._launcher = Launcher(self._spawn)
        self._environment: dict[str, str] = {}  # as the template was started with
        self._modules: dict[str, tuple[str, int]] = {}  # the file and its time, by name
        self._has_mentioned = False
        atexit.register(self._close, os.getpid())

    def start_crew(self, layout: Layout, surroundings: Surroundings, seed: int) -> LocalCrew:
        self._replace_if_outdated(surroundings)
        changes = self._environment_changes()
        return self._launcher.start_crew(layout, self._command, changes, surroundings, seed)

    def mention_slow_start(self) -> None:
        reason = self._launcher.why_not_forked
        if reason and not self._has_mentioned:
            self._has_mentioned = True
            print(f"rankwise: ranks start as clean interpreters, as {reason}.", file=sys.stderr)

    def _replace_if_outdated(self, surroundings: Surroundings) -> None:
        """A template keeps the modules it has imported, so one that has changed gets a new one."""
        module, file = surroundings.module, surroundings.file
        if module and file and os.path.exists(file):
            version = file, os.stat(file).st_mtime_ns
            if self._modules.setdefault(module, version) != version:
                self._launcher.close()
                self._modules = {module: version}

    def _environment_changes(self) -> dict[str, str | None]:
        _ = self._launcher.template  # starting one is what records its environment
        names = {name for name, _ in os.environ.items() ^ self._environment.items()}
        return {name: os.environ.get(name) for name in names}

    def _spawn(self) -> Template:
        self._environment = dict(os.environ)
        return Template.spawn(self._command)

    def _close(self, pid: int) -> None:
        if pid == os.getpid():
            self._launcher.close()


@contextmanager
def own_template(virtual_gpus: int, for_script: bool = False) -> Iterator[OwnTemplate]:
    """It serves one caller at a time.

    Scripts have one of their own. The other holds the modules of earlier functions, which a script
    would find imported before its environment was set.
    """
    own = _template_of(os.getpid(), virtual_gpus, for_script)
    with own.lock:
        yield own


@cache
def _template_of(pid: int, virtual_gpus: int, for_script: bool) -> OwnTemplate:
    """By process, as a forked child must not use its parent's. Virtual GPUs never go again."""
    return OwnTemplate(virtual_gpus)


def _build_virtual_gpus() -> None:
    """Do it here, where the line about compiling is seen, and an error reaches the caller."""
    from rankwise.devices.virtual import build

    try:
        build.library(lambda line: print(line, file=sys.stderr, flush=True))
    except build.BuildError as error:
        raise SettingError(str(error)) from None
