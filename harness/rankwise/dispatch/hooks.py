"""Runs hooks around a function, in an order that does not depend on who added theirs first.

A hook takes `proceed`, and then the function's own arguments. It may act before and after it calls
`proceed`, pass other arguments on, or give the result itself.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from types import MethodType
from typing import Concatenate, Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Stage(IntEnum):
    """When a hook runs. The earliest is outermost, and those of one stage run oldest first."""

    BEFORE = auto()  # nothing has seen the call, so one that ends here never took place
    CHECK = auto()  # a simulated backend refuses bad arguments
    REPORT = auto()  # the supervisor is told
    FOLLOW = auto()  # the waits for the call are tracked
    SIMULATE = auto()  # a thread group carries it, and torch's backend is never reached
    LOWER = auto()  # gloo is given host views of a simulated device's tensors


class Chain(Generic[_P, _R]):
    """A function and its hooks. `run` calls them all, and costs no frame of its own."""

    def __init__(self, function: Callable[_P, _R]) -> None:
        self.run = function
        self._function = function
        self._hooks: list[tuple[Stage, Callable[Concatenate[Callable[_P, _R], _P], _R]]] = []

    def add(self, stage: Stage, hook: Callable[Concatenate[Callable[_P, _R], _P], _R]) -> None:
        self._hooks.append((stage, hook))
        self._hooks.sort(key=lambda entry: entry[0])
        run = self._function
        for _, each in reversed(self._hooks):
            run = MethodType(each, run)  # a `partial` that is quicker to call
        self.run = run
