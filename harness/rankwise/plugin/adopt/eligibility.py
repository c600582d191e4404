"""Decides which classes can be adopted. Nothing here imports torch."""

import inspect
from collections.abc import Iterator
from types import CodeType

import pytest

from rankwise.plugin.adopt import torch_internals

# Matched by name, so that a project's own copy of one gets the notice too.
_DISTRIBUTED = {"MultiProcessTestCase", "MultiThreadedTestCase"}

# On an adopted item that turned out, as it ran, to need torch's own processes: the notice of that.
LEFT_TO_TORCH = pytest.StashKey[str]()


def is_distributed(cls: type) -> bool:
    return any(base.__name__ in _DISTRIBUTED for base in cls.__mro__)


def why_not_adoptable(cls: type) -> str:
    """Why this class must stay on its own launcher; empty if it can be adopted."""
    base = torch_internals.multi_process_test_case()
    if base is None or not issubclass(cls, base):
        return "not derived from torch's MultiProcessTestCase"
    if not torch_internals.recognised():
        return f"the test classes of torch {torch_internals.version()} are not recognised"
    for name in torch_internals.LAUNCHER_METHODS:
        if inspect.getattr_static(cls, name) is not vars(base)[name]:
            return f"{name} is overridden"
    own_classes = [each for each in cls.__mro__ if each not in base.__mro__]
    for own in own_classes:
        for code in _code_of(own):
            used = torch_internals.LAUNCHER_STATE.intersection(code.co_names)
            if used:
                return f"self.{min(used)} is used"
    return ""


def _code_of(cls: type) -> Iterator[CodeType]:
    """The code of the class's methods, and of the functions inside them."""
    functions = (inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each))
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    while codes:
        code = codes.pop()
        yield code
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
