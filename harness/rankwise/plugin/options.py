"""Declares the options of `launch/options.py` to pytest, as flags and ini keys, and reads them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from rankwise.backends import DEFAULT_BACKEND, THREADS
from rankwise.launch.options import OPTIONS as OPTIONS
from rankwise.launch.options import Option, Options
from rankwise.launch.settings import NO_SPAWN_ON_THREADS, SettingError
from rankwise.plugin import ini

KEY = pytest.StashKey[Options]()


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "tests on several ranks")
    for option in OPTIONS.values():
        if not option.metavar:
            group.addoption(option.flag, dest=option.key, action="store_true", help=option.help)
            parser.addini(option.key, option.help, type="bool", default=False)
            continue
        if option.has_flag:
            group.addoption(option.flag, dest=option.key, metavar=option.metavar, help=option.help)
        parser.addini(option.key, option.help)


def on_command_line(config: pytest.Config, option: Option) -> str | None:
    """The option as it was typed, such as `--rank-seed=3`; None if it was not."""
    value = config.getoption(option.key, None)
    if value is None or value is False:
        return None
    return f"{option.flag}={value}" if option.metavar else option.flag


def given_timeout(config: pytest.Config) -> float | None:
    """For tests that have limits of their own, which only a limit that was asked for replaces."""
    option = OPTIONS["timeout"]
    given = on_command_line(config, option) or ini.values_of(config, [option.key])
    return config.stash[KEY].timeout if given else None


def read(config: pytest.Config) -> Options:
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}  # how each value was given, for an error to quote
    ini_values = ini.values_of(config, [option.key for option in OPTIONS.values()])
    for name, option in OPTIONS.items():
        typed = on_command_line(config, option)
        if typed is not None:
            text, sources[name] = str(config.getoption(option.key)), typed
        elif option.key in ini_values:
            text = ini_values[option.key]
            sources[name] = f"the ini key {option.key} = {text}"
        else:
            continue
        try:
            values[name] = option.value_of(text)
        except SettingError as error:
            raise pytest.UsageError(f"{sources[name]}: {error}") from None

    chosen = Options(**values)
    if on_command_line(config, OPTIONS["default_backends"]):
        chosen = replace(chosen, backends=chosen.default_backends)
    try:
        _check_sizes(chosen)
    except SettingError as error:
        raise pytest.UsageError(f"{sources['size_ranges']}: {error}") from None
    if chosen.start == "spawn" and on_command_line(config, OPTIONS["start"]):
        _check_spawning(chosen, sources["start"])
    if chosen.all and chosen.adopt:
        raise pytest.UsageError(
            "--rank-all is for tests that torchrun starts, and --rank-adopt for those that start "
            "their own ranks. Use one of them in a run."
        )
    if chosen.virtual_gpus:
        _check_virtual_gpus(chosen, sources)
    if chosen.trace:
        chosen = replace(chosen, trace=_trace_folder(config, chosen.trace, sources["trace"]))
    return chosen


def _check_sizes(chosen: Options) -> None:
    # With no backend named, a size may be meant for tests that are marked for threads.
    roomiest = THREADS if chosen.most_threads > chosen.most_processes else DEFAULT_BACKEND
    for sizes in chosen.size_ranges:
        for backend in chosen.backends or [roomiest]:
            chosen.check_limit(sizes[-1], backend)


def _check_virtual_gpus(chosen: Options, sources: dict[str, str]) -> None:
    for name in ("require_devices", "attach"):
        if getattr(chosen, name):
            raise pytest.UsageError(
                f"{sources[name]} is for runs on real devices, but {sources['virtual_gpus']} "
                "takes their place. Leave one out, or pass --rank-virtual-gpus=0."
            )


def _check_spawning(chosen: Options, source: str) -> None:
    if all(backend.shares_process for backend in chosen.default_backends):
        raise pytest.UsageError(f"{source}: {NO_SPAWN_ON_THREADS}")


def _trace_folder(config: pytest.Config, given: Path, source: str) -> Path:
    """A relative path starts where it was written: at the ini file, or in the shell."""
    start = config.invocation_params.dir
    if config.inipath and not on_command_line(config, OPTIONS["trace"]):
        start = config.inipath.parent
    folder = start / given
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise pytest.UsageError(f"{source}: a file is in the way of this folder. Name another.")
    return folder
