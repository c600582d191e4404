"""Every private name of pytest and pluggy that the plugin uses, with the reason.

What differs between versions of pytest is here too, told apart by what each version has. Only a
session with ranked tests imports this module. It calls `require` first, so that a name that pytest
has dropped gives those tests one plain error.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TextIO

import pytest
from _pytest import (
    _code,
    debugging,
    logging,
    monkeypatch,
    python,
    runner,
    scope,
    skipping,
    terminal,
)
from _pytest.assertion import util as assertion_util
from _pytest.fixtures import FixtureDef  # public from pytest 8
from _pytest.unittest import TestCaseFunction, UnitTestCase

from rankwise.patching import patch

# The unittest nodes are subclassed, to give `RankTestCase` and adopted classes their ranks.
__all__ = ["FixtureDef", "TestCaseFunction", "UnitTestCase"]


def require(item: pytest.Item) -> None:
    """Raise AttributeError unless pytest has what a ranked item needs, on any backend."""
    config = item.config
    _look_up(item, "_fixtureinfo.name2fixturedefs", "_fixtureinfo.prune_dependency_tree")
    _look_up(item, "_initrequest", "_request", "_report_sections", "stash._storage")
    _look_up(item.session, "_setupstate.teardown_exact")
    _look_up(config, "_parser._groups", "_parser._anonymous", "_parser.optparser")
    _look_up(config.pluginmanager, "_inner_hookexec")
    _look_up(skipping, "xfailed_key")
    _look_up(debugging, "pytestPDB._init_pdb")
    _look_up(logging, "_LiveLoggingStreamHandler")
    if config.pluginmanager.has_plugin("tmpdir"):
        _look_up(config, "_tmp_path_factory._given_basetemp")
    if config.pluginmanager.has_plugin("capturemanager"):
        _look_up(_capture_manager(config), "_global_capturing", "suspend_global_capture")


def _look_up(owner: object, *names: str) -> None:
    attrgetter(*names)(owner)


# Collection


def call_spec(name: str, value: object, id_: str) -> object:
    """An item gets the part of its id in brackets only from a call spec."""
    spec_class = getattr(python, "CallSpec" if hasattr(python, "CallSpec") else "CallSpec2")
    return spec_class(
        params={name: value},
        indices={name: 0},
        _arg2scope={name: scope.Scope.Function},
        _idlist=[id_],
    )


class ParametrisedMethod(TestCaseFunction):
    """A unittest method whose item has an id in brackets, which pytest takes for its name."""

    def _getinstance(self) -> object:
        return self.cls(self.originalname)

    def setup(self) -> None:
        if hasattr(TestCaseFunction, "_getinstance"):
            super().setup()
            return
        # Before pytest 8.2, this is where the instance is made.
        self._explicit_tearDown = None
        self._testcase = self._getinstance()  # type: ignore[misc]
        self._obj = getattr(self._testcase, self.originalname)
        self._request._fillfixtures()


# The command line


def options_by_flag(config: pytest.Config) -> dict[str, tuple[str, argparse.Action]]:
    """Each flag's group and action. A reproduce command keeps a project's own flags."""
    parser = config._parser
    actions = parser.optparser._option_string_actions
    known = {}
    for group in (*parser._groups, parser._anonymous):  # before pytest 9, the last is apart
        for option in group.options:
            for flag in actions.keys() & set(option.names()):
                known[flag] = group.name, actions[flag]
    return known


def expand_argument_files(config: pytest.Config, arguments: Sequence[str]) -> list[str]:
    parser = config._parser.optparser
    if not parser.fromfile_prefix_chars:  # before pytest 8.2
        return list(arguments)
    return parser._read_args_from_files(list(arguments))


# Reports


def forget_xfail(item: pytest.Item) -> None:
    """The ranks have applied the marker. Applied again outside, it would accept a crash."""
    item.stash[skipping.xfailed_key] = None


def skip_at_the_test(reason: str) -> BaseException:
    """A skip that is reported at the test's line, and not at ours."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def mark_as_debugged(report: pytest.TestReport) -> None:
    """Keeps the summary from showing the failure a second time, as after pytest's own --pdb."""
    patch(report, "_pdbshown", True, reason="the summary leaves out such a report", new=True)


def terminal_reporter(config: pytest.Config, file: TextIO) -> object:
    """The class is public from pytest 8.4."""
    return terminal.TerminalReporter(config, file)


def divert_hooks(config: pytest.Config, handlers: Mapping[str, Callable[..., None]]) -> None:
    """Call these instead of every implementation of their hooks."""
    call_all = config.pluginmanager._inner_hookexec

    def call(name: str, methods: Any, arguments: Mapping[str, object], first_only: bool) -> object:
        if name not in handlers:
            return call_all(name, methods, arguments, first_only)
        handlers[name](**arguments)
        return None if first_only else []

    reason = "a rank must not write the session's reports"
    patch(config.pluginmanager, "_inner_hookexec", call, reason=reason)


def warn_of_stray_exceptions(config: pytest.Config) -> None:
    """Of those from threads and finalisers that pytest has noted since its own last look.

    Before pytest 8.4 there is nothing to call: it looks around the whole of each phase.
    """
    __tracebackhide__ = True
    collectors = {
        "threadexception": "collect_thread_exception",
        "unraisableexception": "collect_unraisable",
    }
    for plugin, name in collectors.items():
        collect = getattr(config.pluginmanager.get_plugin(plugin), name, None)
        if collect:
            collect(config)


def raises_block() -> tuple[type, str]:
    """The class of `with pytest.raises(...)`, and its attribute for the expected exceptions."""
    block = pytest.raises(Exception)
    plural = hasattr(block, "expected_exceptions")  # from pytest 8.4
    return type(block), "expected_exceptions" if plural else "expected_exception"


# Temporary folders


def base_temp(config: pytest.Config) -> Path | None:
    """The factory is otherwise a fixture, which the pytest process does not set up for ranks."""
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if factory else None


def use_own_temp(config: pytest.Config, folder: Path) -> None:
    """Give a rank its own `tmp_path` factory. It makes the folder on first use."""
    factory = pytest.TempPathFactory.from_config(config, _ispytest=True)
    factory._given_basetemp = folder
    patch(config, "_tmp_path_factory", factory, reason="each rank has its own tmp_path")


# Fixtures


def is_fixture(function: object) -> bool:
    """Before pytest 8.4, `@pytest.fixture` returns a function, and not an object of its own."""
    return hasattr(function, "_pytestfixturefunction")


def fixtures_of(item: pytest.Function) -> Iterator[FixtureDef[Any]]:
    """The definition that each of the item's fixture names resolves to, unless parametrised."""
    for name in item.fixturenames:
        definitions = item._fixtureinfo.name2fixturedefs.get(name)
        if definitions:
            yield definitions[-1]


def fixture_value(item: pytest.Function, name: str) -> object:
    return item._request.getfixturevalue(name)


def replace_fixture(definition: FixtureDef[Any], function: Callable[[], object]) -> None:
    """Make a fixture return a value from elsewhere, without setting up what it depends on."""
    reason = "the fixture has run in the pytest process"
    patch(definition, "func", function, reason=reason)
    patch(definition, "argnames", (), reason=reason)


def start_afresh(item: pytest.Function) -> None:
    """Ready an item to run in a rank, maybe not for the first time, and with no state shared."""
    item._fixtureinfo.prune_dependency_tree()  # of what only replaced fixtures depend on
    item._initrequest()
    item._report_sections = []
    stash = pytest.Stash()
    stash._storage.update(item.stash._storage)
    item.stash = stash
    item.user_properties = list(item.user_properties)
    item.own_markers = list(item.own_markers)
    if isinstance(item.parent, pytest.Class):  # the next use makes a new instance of the class
        for name in ("_instance", "_obj"):
            vars(item).pop(name, None)


def tear_down_for(session: pytest.Session, nextitem: pytest.Item | None) -> None:
    """End the scopes that `nextitem` is not in, outside any test's own teardown."""
    session._setupstate.teardown_exact(nextitem)


def remember_packages(session: pytest.Session) -> None:
    """A package's setup searches the disk for its `__init__.py`. Do that once, for all ranks."""
    if not hasattr(python, "importtestmodule"):  # before pytest 8, the node keeps its module
        return
    find = cache(python.importtestmodule)
    patch(python, "importtestmodule", find, reason="each rank would search the disk again")
    modules = [module for module in sys.modules.values() if type(module) is ModuleType]
    imported = {vars(module).get("__file__") for module in modules}
    nodes = {node for item in session.items for node in item.listchain()}
    for node in nodes:
        file = node.path / "__init__.py"
        if isinstance(node, pytest.Package) and str(file) in imported:
            with suppress(Exception):  # each rank will try again, and report it
                find(file, session.config)


# Capturing, live logs and the debugger


def _capture_manager(config: pytest.Config) -> Any:
    """None under `-p no:capture`. Its class is not public."""
    return config.pluginmanager.getplugin("capturemanager")


def hand_capture_over(config: pytest.Config) -> None:
    """In a rank, whose descriptors 1 and 2 are already the supervisor's pipes.

    Logging handlers made during collection still hold pytest's capture files, so those are pointed
    at the pipes as well. `capsys` and `capfd` go on working.
    """
    manager = _capture_manager(config)
    if manager is None or manager._global_capturing is None:
        return
    inherited = manager._global_capturing
    for fd, stream in ((1, inherited.out), (2, inherited.err)):
        if hasattr(stream, "targetfd"):
            os.dup2(fd, stream.tmpfile.fileno())
    idle = type(inherited)(None, None, None)
    idle.start_capturing()
    change = patch(manager, "_global_capturing", idle, reason="the supervisor captures a rank")
    config.add_cleanup(change.undo)  # which also keeps the inherited files from being closed


def stop_capturing(config: pytest.Config) -> None:
    """In a clean interpreter, so that descriptors 1 and 2 are the supervisor's pipes again."""
    manager = _capture_manager(config)
    if manager is not None:
        manager.suspend_global_capture(in_=True)


@contextmanager
def capture_suspended(manager: Any) -> Iterator[None]:
    """The capture manager is not public, and only its state says whether to resume it."""
    if manager is None or manager._global_capturing is None:
        yield
        return
    was_capturing = manager._global_capturing.is_started()
    manager.suspend_global_capture(in_=True)
    try:
        yield
    finally:
        manager.resume_global_capture()
        if not was_capturing:
            manager.suspend_global_capture()


def divert_live_logs(config: pytest.Config, say: Callable[[str], None]) -> None:
    handler = getattr(config.pluginmanager.getplugin("logging-plugin"), "log_cli_handler", None)
    if isinstance(handler, logging._LiveLoggingStreamHandler):
        reason = "log_cli writes to a terminal, which a rank does not have"
        patch(handler, "emit", lambda record: say(handler.format(record)), reason=reason)


def use_debugger(make: Callable[[], object]) -> None:
    """For `pytest.set_trace`, `--trace`, and a `pdb.set_trace` that was imported by name."""
    reason = "a rank's prompt goes through its supervisor"
    patch(debugging.pytestPDB, "_init_pdb", lambda *_, **__: make(), reason=reason)


# Thread ranks. Only they pay if pytest drops one of these.


class RunAttribute(NamedTuple):
    """A place where pytest keeps the state of the running test."""

    owner: type
    name: str
    fresh: Callable[[Any], object]  # makes one rank's value from the original


def attributes_of_a_run(config: pytest.Config, item: pytest.Function) -> list[RunAttribute]:
    """They are looked up on instances: one that pytest has renamed must not be shared unnoticed."""

    def new_handler(original: logging.LogCaptureHandler) -> logging.LogCaptureHandler:
        handler = logging.LogCaptureHandler()
        handler.setFormatter(original.formatter)
        return handler

    setup_state = runner.SetupState
    attributes = [
        RunAttribute(FixtureDef, "cached_result", lambda _: None),
        RunAttribute(FixtureDef, "_finalizers", lambda _: []),
        RunAttribute(pytest.Session, "_setupstate", lambda _: setup_state()),
        RunAttribute(pytest.Config, "_tmp_path_factory", lambda original: original),
    ]
    for definition in fixtures_of(item):
        _look_up(definition, "cached_result", "_finalizers")
    logs = config.pluginmanager.getplugin("logging-plugin")
    if logs is not None:
        for name in ("caplog_handler", "report_handler"):
            _look_up(logs, name)
            attributes.append(RunAttribute(type(logs), name, new_handler))
    manager = _capture_manager(config)
    if manager is not None:
        _look_up(manager, "_capture_fixture")
        attributes.append(RunAttribute(type(manager), "_capture_fixture", lambda _: None))
    return attributes


def captures_loggers_that_do_not_propagate() -> bool:
    """Older versions listen to the root logger alone."""
    return hasattr(logging.catching_logs, "attached_loggers")


def replace_log_catching(catching: Callable[..., object]) -> None:
    reason = "it adds each rank's handlers to dozens of loggers, which all thread ranks share"
    patch(logging, "catching_logs", catching, reason=reason)


def remember_sources() -> None:
    find = _code.TracebackEntry.getsource
    found: dict[object, object] = {}

    def getsource(entry: _code.TracebackEntry, astcache: Any = None) -> object:
        key = entry.path, entry.getfirstlinesource(), entry.lineno
        if key not in found:
            found[key] = find(entry, astcache)
        return found[key]

    reason = "each thread rank would parse every file of its traceback, torch's huge ones too"
    patch(_code.TracebackEntry, "getsource", getsource, reason=reason)


AssertionHooks = tuple[Any, Any, Any]
NO_ASSERTION_HOOKS: AssertionHooks = (None, None, None)


def swap_assertion_hooks(hooks: AssertionHooks) -> AssertionHooks:
    """The globals behind assertion detail, which the first rank to finish would clear for all."""
    util = assertion_util
    before = util._reprcompare, util._assertion_pass, util._config
    util._reprcompare, util._assertion_pass, util._config = hooks
    return before


def absent_in_monkeypatch() -> object:
    """What a `MonkeyPatch` notes as the earlier value of something that was not there."""
    return getattr(monkeypatch, "NOTSET" if hasattr(monkeypatch, "NOTSET") else "notset")


Change = tuple[Any, Any, object]  # the holder, the attribute or key, and the value before


def changes_of(monkey: pytest.MonkeyPatch) -> tuple[Sequence[Change], Sequence[Change]]:
    """Its attributes and its items."""
    return monkey._setattr, monkey._setitem
