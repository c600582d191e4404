"""The shell command that runs one failing item again."""

import argparse
import os
import shlex
from collections import deque
from collections.abc import Iterator

import pytest

from rankwise.launch.plan import Plan
from rankwise.plugin import options, pytest_internals
from rankwise.plugin.other_plugins.drawn_options import drawn_options
from rankwise.verdict.injected import Target

# The fields of `Options` that the command sets for its one item.
_SET_FOR_THE_ITEM = ("size_ranges", "default_backends", "seed", "fault")
# Groups of options that choose, spread or report tests. Any other may change what a test does.
_DROPPED_GROUPS = {
    *("general", "terminal reporting", "collect", "debugconfig", "logging", "pytest-warnings"),
    *("rankwise", "xdist", "cov", "rerunfailures", "timeout"),
    "shard",
}
# pytest-split, pytest-test-groups and pytest-testmon name their groups with a sentence.
_DROPPED_SENTENCES = ("Split tests into groups", "split your tests into", "automatically select")
_KEPT_ANYWAY = {
    *("inifilename", "rootdir", "confcutdir", "override_ini", "plugins", "pythonwarnings"),
    *("importmode", "runxfail", "log_level", "noconftest", "disable_plugin_autoload"),
    "timeout",
}


def command(item: pytest.Item, plan: Plan, seed: int, fault: Target | None = None) -> str:
    config = item.config
    words = []
    if config.stash[options.KEY].attach:
        words += ["torchrun", "--standalone", f"--nproc-per-node={plan.size}", "-m"]
    words += ["pytest", _address(item)]
    words += [f"--ranks={plan.size}", f"--rank-backend={plan.backend}", f"--rank-seed={seed}"]
    if fault:
        words.append(f"--rank-fault={fault}")
    for name, option in options.OPTIONS.items():
        typed = options.on_command_line(config, option)
        if typed and name not in _SET_FOR_THE_ITEM:
            words.append(typed)
    chosen = config.stash[options.KEY]
    if chosen.all and plan.start == "spawn" and not chosen.start:
        words.append("--rank-start=spawn")  # the import that called for it may be another file's
    return shlex.join([*words, *other_options(config), *drawn_options(config)])


def item_command(item: pytest.Item) -> str:
    """For a test that chooses its own ranks."""
    config = item.config
    typed = (options.on_command_line(config, option) for option in options.OPTIONS.values())
    words = ["pytest", _address(item), *filter(None, typed)]
    return shlex.join([*words, *other_options(config), *drawn_options(config)])


def _address(item: pytest.Item) -> str:
    path = os.path.relpath(item.path, item.config.invocation_params.dir)
    return f"{path}::{item.nodeid.partition('::')[2]}"


def session_command(config: pytest.Config) -> str:
    words = ["pytest", *map(str, config.invocation_params.args)]
    return shlex.join([*words, *drawn_options(config)])


def other_options(config: pytest.Config) -> Iterator[str]:
    """The options of pytest, its plugins and the project that may change what a test does."""
    known = pytest_internals.options_by_flag(config)
    words = deque(_typed_arguments(config))
    while words:
        word = words.popleft()
        is_long = word.startswith("--")
        flag = word.partition("=")[0] if is_long else word[:2]
        if flag not in known:
            continue
        group, action = known[flag]
        values = _take_values(action, words) if word == flag else []
        dropped = group in _DROPPED_GROUPS or group.startswith(_DROPPED_SENTENCES)
        if dropped and action.dest not in _KEPT_ANYWAY:
            continue
        if is_long and len(values) == 1:
            yield f"{word}={values[0]}"
        else:
            yield from (word, *values)


def _typed_arguments(config: pytest.Config) -> list[str]:
    given = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    given += map(str, config.invocation_params.args)
    try:
        return pytest_internals.expand_argument_files(config, given)
    except pytest.UsageError:  # a test has moved the file, or the working directory
        return given


def _take_values(action: argparse.Action, words: deque[str]) -> list[str]:
    """Remove the words that follow a flag and belong to it."""
    if action.nargs is None:  # exactly one, which may be negative
        return [words.popleft()] if words else []
    if action.nargs == "?":
        most = 1
    else:
        most = action.nargs if isinstance(action.nargs, int) else len(words)
    values: list[str] = []
    while words and len(values) < most and not words[0].startswith("-"):
        values.append(words.popleft())
    return values
