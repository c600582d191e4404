"""Forks a child from a template, where `spawn` or `forkserver` would have it import torch anew.

A child for which no template is right starts as it would have.
"""

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from multiprocessing import (
    connection,
    context,
    forkserver,
    popen_forkserver,
    reduction,
    resource_tracker,
    spawn,
    util,
)
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from rankwise.launch import forking
from rankwise.launch.children import child_server, internals
from rankwise.launch.children.child_server import Load, Loaded, StartChild
from rankwise.launch.children.imports import Inputs
from rankwise.launch.children.parcel import Parcel
from rankwise.launch.fork_server import MOST_FDS
from rankwise.launch.template import Template

_MOST_TEMPLATES = 4  # that are kept without children, and that are made for the same modules
_NEUTRAL = sys.stdlib_module_names | {"rankwise", "__main__", "__mp_main__"}


class _Contents(NamedTuple):
    """What a template imports, and from where."""

    modules: tuple[str, ...]
    files: tuple[str | None, ...]
    path: tuple[str, ...]


class _ChildTemplate(Template):
    """The handle on a `child_server`."""

    @classmethod
    def begin(cls, environment: Mapping[str, str]) -> "_ChildTemplate":
        python, *arguments = forking.python_command(child_server.__name__)
        return cls.spawn([python, *internals.interpreter_flags(), *arguments], env=environment)

    def import_torch(self) -> None:
        self._request(child_server.HEAD_START)

    def load(self, contents: _Contents, environment: dict[str, str]) -> None:
        self.contents, self.environment, self.directory = contents, environment, os.getcwd()
        self.children: weakref.WeakSet[_WarmPopen] = weakref.WeakSet()
        self._loaded: Loaded | None = None
        preparation = spawn.get_preparation_data("template")
        del preparation["authkey"]
        self._request(Load(preparation, contents.modules, environment))

    @property
    def loaded(self) -> Loaded:
        """It waits for the imports."""
        if self._loaded is None:
            try:
                self._loaded = self._channel.receive()
            except EOFError:
                self._loaded = Loaded(Inputs(), usable=False)
            self._has_started_any = True
        return self._loaded

    @property
    def in_use(self) -> bool:
        return any(child.is_running() for child in self.children)

    def suits(self, contents: _Contents, environment: Mapping[str, str]) -> bool:
        if contents != self.contents:
            return False
        inputs = self.loaded.inputs
        moved = inputs.directory and self.directory != os.getcwd()
        return not (moved or inputs.differ(self.environment, environment))

    def start_child(self, environment: dict[str, str], fds: list[int]) -> None:
        self._request(StartChild(environment), fds)


class _WarmPopen(popen_forkserver.Popen):
    """As with `forkserver`, a pipe brings the child's pid and then its exit code."""

    def __init__(self, parcel: Parcel, template: _ChildTemplate, environment: dict[str, str]):
        self._template, self._environment = template, environment
        process: Any = parcel
        super().__init__(process)
        template.children.add(self)

    def is_running(self) -> bool:
        try:
            return self.returncode is None and not connection.wait([self.sentinel], 0)
        except (OSError, ValueError):  # it has been closed
            return False

    def _launch(self, parcel: Parcel) -> None:
        context.set_spawning_popen(self)
        try:
            preparation = reduction.ForkingPickler.dumps(spawn.get_preparation_data(parcel.name))
        finally:
            context.set_spawning_popen(None)
        tracker: Any = resource_tracker.getfd()
        self.sentinel, their_sentinel = os.pipe()
        their_data, data = os.pipe()
        # The child takes the closing of `data` for the end of its parent.
        self.finalizer = util.Finalize(self, _close, (self.sentinel, data))
        fds = [0, 1, 2, their_sentinel, their_data, tracker, *parcel.fds]
        try:
            self._template.start_child(self._environment, fds)
        finally:
            _close(their_sentinel, their_data)
        with open(data, "wb", closefd=False) as pipe:
            pipe.write(preparation)
            pipe.write(parcel.data)
        self.pid = forkserver.read_signed(self.sentinel)


class WarmStarts:
    """Keeps the templates of one process, each for the children that import the same modules."""

    def __init__(self) -> None:
        self.test_module = ""  # of the test that is running
        self.slow_starts: dict[str, None] = {}  # why some modules' children could not be forked
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._templates: list[_ChildTemplate] = []  # the one last used comes last
        self._early: _ChildTemplate | None = None  # it imports torch, and will become the first
        self._made: Counter[_Contents] = Counter()
        self._fork_servers_environment: dict[str, str] | None = None
        self._patches = internals.replace_popen(self._start)

    def start_early(self) -> None:
        """Have the first template import torch now, while this process does so too."""
        if not (self._early or self._made):
            self._early = _ChildTemplate.begin(os.environ)
            self._early.import_torch()

    def close(self) -> None:
        """A template with children ends with this process, whose exit handlers may join them."""
        for each in self._patches:
            each.undo()
        if self._early:
            self._early.close()
        self._retire(keep=0)

    def _start(
        self, method: str, start_cold: Callable[[object], internals.Popen], process: BaseProcess
    ) -> internals.Popen:
        if os.getpid() != self._pid:
            return start_cold(process)
        environment = self._environment_for(method)
        if "torch" not in sys.modules or os.fsdecode(spawn.get_executable()) != sys.executable:
            return start_cold(process)
        parcel = Parcel(process)
        modules = self._modules_for(parcel, internals.is_pool_worker(process))
        if modules and method == "forkserver":
            modules = (*internals.fork_servers_imports(), *modules)
        if modules and len(parcel.fds) <= MOST_FDS - child_server.OWN_FDS:
            with self._lock:
                template = self._template_for(_contents_of(modules), environment)
                guessed = modules[-1] not in parcel.modules
                read = template.loaded.inputs.place_read if template and guessed else ""
                if template and read:  # a task may set it first, and import that module later
                    self._note_slow(template.contents, f"importing them reads {read}")
                elif template:
                    return _WarmPopen(parcel, template, environment)
        return start_cold(parcel)

    def _environment_for(self, method: str) -> dict[str, str]:
        if method == "spawn":
            return dict(os.environ)
        # Python's fork server starts with the first child, and later ones get its environment.
        if self._fork_servers_environment is None:
            self._fork_servers_environment = dict(os.environ)
        return self._fork_servers_environment

    def _modules_for(self, parcel: Parcel, is_pool_worker: bool) -> tuple[str, ...]:
        """Those to import ahead. The child imports any others itself, when it would have."""
        named = [name for name in parcel.modules if name.partition(".")[0] not in _NEUTRAL]
        own = [name for name in named if name.partition(".")[0] != "torch"]
        # A pool gets its tasks later. They nearly always need the module of the test.
        if self.test_module in own or (is_pool_worker and self.test_module and not own):
            return (self.test_module,)
        return tuple(own or named)

    def _template_for(
        self, contents: _Contents, environment: dict[str, str]
    ) -> _ChildTemplate | None:
        template = next((t for t in self._templates if t.suits(contents, environment)), None)
        if template is None:
            if self._made[contents] >= _MOST_TEMPLATES:
                self._note_slow(contents, "importing them reads a variable that keeps changing")
                return None
            template = self._make(contents, environment)
        self._templates.remove(template)
        self._templates.append(template)
        if template.loaded.why_not_forked:
            self._note_slow(contents, template.loaded.why_not_forked)
        return template if template.loaded.usable and template.alive else None

    def _make(self, contents: _Contents, environment: dict[str, str]) -> _ChildTemplate:
        self._retire(keep=_MOST_TEMPLATES - 1)
        template = self._finish_early_one(contents, environment)
        if template is None:
            template = _ChildTemplate.begin(environment)
            template.load(contents, environment)
        self._templates.append(template)
        self._made[contents] += 1
        return template

    def _finish_early_one(
        self, contents: _Contents, environment: dict[str, str]
    ) -> _ChildTemplate | None:
        """None if it is of no use, which may be only because it imported torch too soon."""
        template, self._early = self._early, None
        if template is None:
            return None
        template.load(contents, environment)
        if template.loaded.usable:
            return template
        template.close()
        return None

    def _retire(self, keep: int) -> None:
        unused = [template for template in self._templates if not template.in_use]
        for template in unused[: max(0, len(unused) - keep)]:
            self._templates.remove(template)
            template.close()

    def _note_slow(self, contents: _Contents, reason: str) -> None:
        notice = f"children of {contents.modules[-1]} import their modules anew, as {reason}."
        self.slow_starts[notice] = None


def _contents_of(modules: tuple[str, ...]) -> _Contents:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
    return _Contents(modules, tuple(files), tuple(map(str, sys.path)))


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
