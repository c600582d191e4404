"""The ranks' side of `run_script`: starts and ends a script as its own interpreter would."""

import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType

from rankwise.patching import patch
from rankwise.rank import shutdown


def run_as_main(command: Sequence[str], first_in_path: str) -> bool:
    """`command` is what follows `python`. Returns whether the script made a process group."""
    from rankwise.rank.reporting import follow_groups  # which needs private names of torch

    groups_made = follow_groups()
    sys.path.insert(0, first_in_path)
    pid = os.getpid()
    shutdown.pass_on_clean_exit(pid)
    try:
        _execute(command)
    except shutdown.LeftAtOnce:
        return bool(groups_made)
    except SystemExit as stop:
        if os.getpid() != pid:
            shutdown.leave_forked_child(stop.code)
        if stop.code not in (None, 0):
            shutdown.finish_files()
            raise
    except BaseException:
        shutdown.finish_files()
        raise
    if os.getpid() != pid:
        shutdown.leave_forked_child(0)
    shutdown.run_exit_steps()
    return bool(groups_made)


def _execute(command: Sequence[str]) -> None:
    if command[0] == "-m":
        patch(sys, "argv", list(command[1:]), reason="they are the script's arguments")
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
        return
    patch(sys, "argv", list(command), reason="they are the script's arguments")
    # Not by runpy, which ends `__main__` before the script's threads and exit handlers have ended.
    file = os.path.abspath(command[0])
    loader = SourceFileLoader("__main__", file)
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=file, __loader__=loader)
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(module))
