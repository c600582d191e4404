"""Finds which module of the model, and which lines of the user's, a call comes from.

It reads the stack, since hooks on every module would change what torch runs and compiles.
"""

from collections.abc import Sequence
from functools import cache
from types import FrameType
from weakref import WeakKeyDictionary

from torch import nn

from rankwise.numerics import internals, names
from rankwise.rank import frames
from rankwise.rank.frames import Origin
from rankwise.verdict.events import Provenance, SourceLine, Stack

# Under these, ranks reach one collective in different ways on purpose.
_EXEMPT = ("/torch/distributed/algorithms/join.py", "/torch/distributed/pipelining/")


class ModuleNames:
    """The qualified names in each model that has made a call on one rank."""

    def __init__(self) -> None:
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def name_of(self, running: Sequence[nn.Module]) -> str:
        """The name of the last of some modules, each of which was called by the one before it."""
        for module in running:
            if module not in self._names and not self._names.get(running[0]):
                self._learn(running[0])  # which may also have been changed since it was last seen
            if module not in self._names:
                self._learn(module)
        # A model has no qualified name of its own, and goes by its class.
        return self._names[running[-1]] or type(names.unwrapped(running[-1])).__name__

    def of_parameters(self) -> dict[int, str]:
        """By the parameter's id."""
        modules = [(name, module) for module, name in self._names.items()]
        return {id(parameter): name for name, parameter in names.named_parameters(modules)}

    def _learn(self, model: nn.Module) -> None:
        # Backwards, so that a module with two names keeps its first.
        for name, module in reversed(list(names.named_modules(model))):
            self._names[module] = name


class Locator:
    """One rank's, for one test."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.names = ModuleNames()

    def trace_back(self, caller: FrameType | None) -> Provenance:
        stack = list(frames.outwards(caller))
        running = internals.running_modules(stack)
        module = self.names.name_of(running) if running else ""
        held_to_lines = self.strict and not any(_is_exempt(f.f_code.co_filename) for f in stack)
        return Provenance(module, _users_lines(stack) if held_to_lines else None)


@cache
def _is_exempt(file: str) -> bool:
    return any(part in file for part in _EXEMPT)


def _users_lines(stack: Sequence[FrameType]) -> Stack:
    lines: list[SourceLine] = []
    for frame in stack:
        file = frame.f_code.co_filename
        kind = frames.origin(file)
        if kind is Origin.ENTRY and lines:
            break
        if kind is Origin.USER and not internals.is_generated(frame):
            lines.append(frames.line_at(frames.place_of(frame)))
    return tuple(reversed(lines))
