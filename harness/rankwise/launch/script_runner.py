"""The ranks' side of `run_script`: starts and ends a script as its own interpreter would."""

import builtins
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType

from rankwise.patching import patch
from rankwise.rank import context, shutdown


def run_as_main(command: Sequence[str], first_in_path: str) -> bool:
    """`command` is what follows `python`. Returns whether the script made a process group."""
    from rankwise.rank.reporting import follow_groups  # which needs private names of torch

    groups_made = follow_groups()
    sys.path.insert(0, first_in_path)
    rank = context.this_rank("a script")
    pid = os.getpid()
    shutdown.pass_on_clean_exit(pid)
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins)
    # Only after the report, whose making may call the script's code, such as its own `sys.stderr`.
    rank.exit_steps.callback(shutdown.clear_globals, module)
    try:
        _execute(command, module)
    except shutdown.LeftAtOnce:
        rank.exit_steps.pop_all()
        return bool(groups_made)
    except SystemExit as stop:
        if os.getpid() != pid:
            shutdown.leave_forked_child(stop.code)
        if stop.code not in (None, 0):
            _put_off_exit_steps(rank)
            raise
    except BaseException:
        _put_off_exit_steps(rank)
        raise
    if os.getpid() != pid:
        shutdown.leave_forked_child(0)
    shutdown.run_exit_steps()
    return bool(groups_made)


def _put_off_exit_steps(rank: context.Rank) -> None:
    """A failure is reported first, as they may hang, or make calls that would bury it."""
    shutdown.finish_files(close=False)
    rank.exit_steps.callback(shutdown.run_exit_steps)


def _execute(command: Sequence[str], module: ModuleType) -> None:
    """runpy's public functions end `__main__` before the script's threads and exit handlers."""
    if command[0] == "-m":
        patch(sys, "argv", list(command[1:]), reason="they are the script's arguments")
        runpy._run_module_as_main(command[1])  # type: ignore[attr-defined]
        return
    patch(sys, "argv", list(command), reason="they are the script's arguments")
    file = os.path.abspath(command[0])
    loader = SourceFileLoader("__main__", file)
    vars(module).update(__file__=file, __loader__=loader)
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(module))
