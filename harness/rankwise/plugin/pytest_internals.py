"""Every private name of pytest and pluggy that the plugin uses, with the reason."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest import debugging, logging, monkeypatch, python, skipping
from _pytest._code import TracebackEntry
from _pytest.assertion import util as assertion_hooks
from _pytest.python import CallSpec
from _pytest.runner import SetupState
from _pytest.scope import Scope
from _pytest.unittest import TestCaseFunction, UnitTestCase

# UnitTestCase and TestCaseFunction are subclassed: `pytest_generate_tests` skips unittest classes.
__all__ = ["TestCaseFunction", "UnitTestCase"]


def raw_ini(config: pytest.Config, name: str) -> object:
    """`getini` insists on one type, and TOML users write `ranks` as a number, a list or a text."""
    entry = config._inicfg.get(name)
    return None if entry is None else entry.value


def parametrized_names(metafunc: pytest.Metafunc) -> set[str]:
    """The names parametrised so far, whether by a marker, a fixture or a hook."""
    return set(metafunc._calls[0].params) if metafunc._calls else set()


def call_spec(name: str, value: object, id_: str) -> CallSpec:
    """An item gets the part of its id in brackets only from a call spec."""
    return CallSpec({name: value}, {name: 0}, {name: Scope.Function}, [id_])


def options_by_flag(config: pytest.Config) -> dict[str, tuple[str, argparse.Action]]:
    """Each flag's group and action. A reproduce command keeps a project's own flags."""
    actions = config._parser.optparser._option_string_actions
    groups = config._parser._groups
    return {f: (g.name, actions[f]) for g in groups for o in g.options for f in o.names()}


def expand_argument_files(config: pytest.Config, arguments: Sequence[str]) -> list[str]:
    return config._parser.optparser._read_args_from_files(list(arguments))


def forget_xfail(item: pytest.Item) -> None:
    """The ranks have applied the marker. Applied again outside, it would accept a crash."""
    item.stash[skipping.xfailed_key] = None


def base_temp(config: pytest.Config) -> Path | None:
    """The factory is otherwise a fixture, which the pytest process does not set up for ranks."""
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if factory else None


def use_own_temp(config: pytest.Config, folder: Path) -> None:
    """Give a rank its own `tmp_path` factory. It makes the folder on first use."""
    factory = pytest.TempPathFactory.from_config(config, _ispytest=True)
    factory._given_basetemp = folder
    setattr(config, "_tmp_path_factory", factory)  # noqa: B010 - Config does not declare it


def fixtures_of(item: pytest.Function) -> Iterator[pytest.FixtureDef[Any]]:
    """The definition that each of the item's fixture names resolves to, unless parametrised."""
    for name in item.fixturenames:
        if definitions := item._fixtureinfo.name2fixturedefs.get(name):
            yield definitions[-1]


def fixture_value(item: pytest.Function, name: str) -> object:
    return item._request.getfixturevalue(name)


def replace_fixture(definition: pytest.FixtureDef[Any], function: Callable[[], object]) -> None:
    """Make a fixture return a value from elsewhere, without setting up what it depends on."""
    vars(definition).update(func=function, argnames=())


def start_afresh(item: pytest.Function) -> None:
    """Ready an item to run in a rank, maybe not for the first time, and with no state shared."""
    item._fixtureinfo.prune_dependency_tree()  # of what only replaced fixtures depend on
    item._initrequest()
    item._report_sections = []
    stash = pytest.Stash()
    stash._storage.update(item.stash._storage)
    item.stash = stash
    item.user_properties, item.own_markers = list(item.user_properties), list(item.own_markers)
    if isinstance(item.parent, pytest.Class):
        for name in ("_instance", "_obj"):
            vars(item).pop(name, None)


def tear_down_for(session: pytest.Session, nextitem: pytest.Item | None) -> None:
    """End the scopes that `nextitem` is not in, outside any test's own teardown."""
    session._setupstate.teardown_exact(nextitem)


def hand_capture_over(config: pytest.Config) -> None:
    """In a rank, whose descriptors 1 and 2 are already the supervisor's pipes.

    Logging handlers made during collection still hold pytest's capture files, so those are pointed
    at the pipes as well. `capsys` and `capfd` go on working.
    """
    manager: Any = config.pluginmanager.getplugin("capturemanager")
    if manager is None or manager._global_capturing is None:
        return
    capture = manager._global_capturing
    for fd, stream in ((1, capture.out), (2, capture.err)):
        if hasattr(stream, "targetfd"):
            os.dup2(fd, stream.tmpfile.fileno())
    manager._inherited = capture  # dropping it would close those files
    manager._global_capturing = type(capture)(None, None, None)
    manager._global_capturing.start_capturing()


def stop_capturing(config: pytest.Config) -> None:
    """In a clean interpreter, so that descriptors 1 and 2 are the supervisor's pipes again."""
    manager: Any = config.pluginmanager.getplugin("capturemanager")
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


def divert_hooks(config: pytest.Config, handlers: Mapping[str, Callable[..., None]]) -> None:
    """Call these instead of every implementation: a rank must not write the session's reports."""
    manager: Any = config.pluginmanager
    call_all = manager._inner_hookexec

    def call(name: str, methods: Any, arguments: Mapping[str, object], first: bool) -> Any:
        if name not in handlers:
            return call_all(name, methods, arguments, first)
        handlers[name](**arguments)
        return None if first else []

    manager._inner_hookexec = call


def divert_live_logs(config: pytest.Config, say: Callable[[str], None]) -> None:
    """The handler behind `log_cli` writes to a terminal, which a rank does not have."""
    handler = getattr(config.pluginmanager.getplugin("logging-plugin"), "log_cli_handler", None)
    if isinstance(handler, logging._LiveLoggingStreamHandler):
        vars(handler)["emit"] = lambda record: say(handler.format(record))


def use_debugger(make: Callable[[], object]) -> None:
    """For `pytest.set_trace`, `--trace`, and a `pdb.set_trace` that was imported by name."""
    setattr(debugging.pytestPDB, "_init_pdb", lambda *_, **__: make())  # noqa: B010


def mark_as_debugged(report: pytest.TestReport) -> None:
    """Keeps the summary from showing the failure a second time, as after pytest's own --pdb."""
    vars(report)["_pdbshown"] = True


def attributes_of_a_run(config: pytest.Config) -> list[tuple[type, str, Callable[[Any], object]]]:
    """Where pytest keeps the state of a running test, and how to get a fresh copy of each part."""

    def new_handler(old: Any) -> logging.LogCaptureHandler:
        handler = logging.LogCaptureHandler()
        handler.setFormatter(old.formatter)
        return handler

    manager = type(config.pluginmanager.getplugin("capturemanager"))
    return [
        (pytest.FixtureDef, "cached_result", lambda _: None),
        (pytest.FixtureDef, "_finalizers", lambda _: []),
        (pytest.Session, "_setupstate", lambda _: SetupState()),
        (pytest.Config, "_tmp_path_factory", lambda old: old),
        (logging.LoggingPlugin, "caplog_handler", new_handler),
        (logging.LoggingPlugin, "report_handler", new_handler),
        *([(manager, "_capture_fixture", lambda _: None)] if manager is not type(None) else []),
    ]


def replace_log_catching(catching: Callable[..., object]) -> None:
    """pytest's own adds each rank's handlers to dozens of loggers, which all thread ranks share."""
    vars(logging)["catching_logs"] = catching


def remember_packages(session: pytest.Session) -> None:
    """A package's set-up searches the disk for its `__init__.py`, again in each rank."""
    find = vars(python)["importtestmodule"] = cache(python.importtestmodule)
    imported = {
        vars(module).get("__file__")
        for module in sys.modules.values()
        if type(module) is ModuleType
    }
    for node in {node for item in session.items for node in item.listchain()}:
        if isinstance(node, pytest.Package) and str(file := node.path / "__init__.py") in imported:
            with suppress(Exception):  # each rank will try again, and report it
                find(file, session.config)


def remember_sources() -> None:
    """pytest parses each file in a traceback, torch's huge ones too, again in each thread rank."""
    find, found = TracebackEntry.getsource, {}

    def getsource(entry: TracebackEntry, astcache: Any = None) -> object:
        if (key := (entry.path, entry.getfirstlinesource(), entry.lineno)) not in found:
            found[key] = find(entry, astcache)
        return found[key]

    setattr(TracebackEntry, "getsource", getsource)  # noqa: B010


def swap_assertion_hooks(hooks: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """The globals behind assertion detail, which the first rank to finish would clear for all."""
    util = assertion_hooks
    old = util._reprcompare, util._assertion_pass, util._config
    util._reprcompare, util._assertion_pass, util._config = hooks
    return old


ABSENT: object = vars(monkeypatch)["NOTSET"]


def changes_of(patch: pytest.MonkeyPatch) -> tuple[Sequence[Any], Sequence[Any]]:
    """Its attributes and its items, each as (holder, key, value before or `ABSENT`)."""
    return patch._setattr, patch._setitem
