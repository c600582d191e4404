"""The shell command that runs one failing item again."""

import os
import shlex
from collections.abc import Iterator

import pytest

from rankwise.launch.settings import DEFAULT_TIMEOUT
from rankwise.plugin import options, pytest_internals
from rankwise.plugin.collection import Plan

# Groups of options that choose, spread or report tests. Any other may change what a test does.
_NOT_THE_TESTS = {
    *("general", "terminal reporting", "collect", "debugconfig", "logging", "pytest-warnings"),
    *("rankwise", "xdist", "cov", "rerunfailures", "timeout"),
}
_KEPT_ANYWAY = {
    *("inifilename", "rootdir", "confcutdir", "override_ini", "plugins", "pythonwarnings"),
    *("importmode", "runxfail", "log_level", "noconftest", "disable_plugin_autoload"),
    "timeout",
}


def command(item: pytest.Item, plan: Plan, seed: int) -> str:
    config = item.config
    chosen = config.stash[options.KEY]
    path = os.path.relpath(item.path, config.invocation_params.dir)
    words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
    if chosen.attach:
        words[:0] = ["torchrun", "--standalone", f"--nproc-per-node={plan.size}", "-m"]
    words += [f"--ranks={plan.size}", f"--rank-backend={plan.backend}", f"--rank-seed={seed}"]
    values = {
        "rank_device": chosen.device,
        "rank_timeout": f"{chosen.timeout:g}" if chosen.timeout != DEFAULT_TIMEOUT else None,
        "rank_schedules": chosen.schedules if chosen.schedules > 1 else None,
        "rank_trace": config.getoption("rank_trace"),
    }
    words += [f"{options.flag(name)}={value}" for name, value in values.items() if value]
    switches = {
        "rank_reuse": chosen.reuse,
        "rank_adopt": chosen.adopt,
        "rank_require_devices": chosen.require_devices,
        "rank_attach": chosen.attach,
    }
    words += [options.flag(name) for name, on in switches.items() if on]
    return shlex.join([*words, *other_options(config)])


def session_command(config: pytest.Config) -> str:
    return shlex.join(["pytest", *map(str, config.invocation_params.args)])


def other_options(config: pytest.Config) -> Iterator[str]:
    known = pytest_internals.options_by_flag(config)
    given = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *config.invocation_params.args]
    try:
        words = pytest_internals.expand_argument_files(config, list(map(str, given)))
    except pytest.UsageError:  # a test has moved the file, or the working directory
        words = list(map(str, given))
    while words:
        word = words.pop(0)
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        if flag not in known:
            continue
        group, action = known[flag]
        taken = [word]
        if word == flag and action.nargs is None:  # its value may be negative
            taken, words = [word, *words[:1]], words[1:]
        elif word == flag:
            count = 1 if action.nargs == "?" else action.nargs
            limit = count if isinstance(count, int) else len(words)
            while words and len(taken) <= limit and not words[0].startswith("-"):
                taken.append(words.pop(0))
        if group not in _NOT_THE_TESTS or action.dest in _KEPT_ANYWAY:
            yield from ["=".join(taken)] if len(taken) == 2 and flag[1] == "-" else taken
