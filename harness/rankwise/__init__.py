"""Test PyTorch distributed code on N ranks. Only the names listed here are public."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwise.launch.failure import RankFailure
    from rankwise.launch.run import run
    from rankwise.launch.script import run_script
    from rankwise.launch.testcase import RankTestCase
    from rankwise.numerics.comparison import compare
    from rankwise.numerics.replicas import assert_replicated
    from rankwise.plugin.once import once
    from rankwise.rank.inject import inject
    from rankwise.rank.inspection import calls, device_memory, unchecked

__all__ = [
    "RankFailure",
    "RankTestCase",
    "assert_replicated",
    "calls",
    "compare",
    "device_memory",
    "inject",
    "once",
    "run",
    "run_script",
    "unchecked",
]

# pytest imports this package in every session, so each name is loaded only when it is used.
_HOMES = {
    "RankFailure": "launch.failure",
    "RankTestCase": "launch.testcase",
    "assert_replicated": "numerics.replicas",
    "calls": "rank.inspection",
    "compare": "numerics.comparison",
    "device_memory": "rank.inspection",
    "inject": "rank.inject",
    "once": "plugin.once",
    "run": "launch.run",
    "run_script": "launch.script",
    "unchecked": "rank.inspection",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"rankwise.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
