"""Acts on a module once somebody else has imported it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankwise.patching import patch


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Change a module without importing it: it is slow to import, or must not be imported yet."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, change))


class _ImportWatch(importlib.abc.MetaPathFinder):
    """Changes one module as soon as it has been imported."""

    def __init__(self, name: str, change: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._change = change
        self._finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self._change(module)

        patch(spec.loader, "exec_module", execute_and_change, reason="imports have no other hook")
        found: ModuleSpec = spec
        return found
