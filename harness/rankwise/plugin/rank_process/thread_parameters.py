"""Gives a thread rank its own copy of the data in a test's parameters, as a fork would."""

import copy
import dataclasses
import enum
import random
from collections import deque
from collections.abc import Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from rankwise.launch.plan import Plan

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_TRAINABLE = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, Plan})


class _Holds(enum.IntEnum):
    """The most that a value contains which a rank could change. What holds nothing is shared."""

    NOTHING = 0
    CONTAINERS = 1
    DATA = 2  # tensors, arrays, generators or modules


def _is_helper(value: object) -> bool:
    """Say whether a part of a module, such as a hook, may refer back to it."""
    return (callable(value) or hasattr(value, "__dict__")) and not isinstance(value, ModuleType)


class OwnParameters:
    """One rank's copies. They last, so that a wider fixture finds its parameter unchanged."""

    def __init__(self) -> None:
        # `deepcopy`'s memo. An object that stands for itself here is shared, not copied.
        self._memo: dict[int, Any] = {}
        self._surveyed: dict[int, tuple[object, _Holds]] = {}
        self._named: set[int] = set()

    def copy(self, parameters: Mapping[str, object], named: Iterable[object]) -> dict[str, object]:
        """`named` are objects that the test may compare with by identity."""
        own = dict(parameters)
        others = {name: value for name, value in own.items() if type(value) not in _ATOMS}
        if others:
            self._named = set(map(id, named))
        for value in others.values():
            self._survey(value, in_module=False)
        for name, value in others.items():
            own[name] = copy.deepcopy(value, self._memo)
        return own

    def _survey(self, value: object, in_module: bool) -> _Holds:
        """Decide whether a value is copied or shared, after deciding that for its parts."""
        if type(value) in _ATOMS:
            return _Holds.NOTHING
        if id(value) in self._surveyed:
            return self._surveyed[id(value)][1]
        self._surveyed[id(value)] = value, _Holds.NOTHING  # It may contain itself.
        holds = self._contents(value, in_module)
        if holds is _Holds.NOTHING and in_module and _is_helper(value):
            holds = _Holds.CONTAINERS
        if holds is _Holds.CONTAINERS and id(value) in self._named:
            holds = _Holds.NOTHING
        self._surveyed[id(value)] = value, holds
        if holds is _Holds.NOTHING:
            self._memo[id(value)] = value
        elif not in_module:
            self._copy_or_share(value)
        return holds

    def _contents(self, value: object, in_module: bool) -> _Holds:
        def most_in(parts: Iterable[object], in_module: bool = in_module) -> _Holds:
            return max((self._survey(part, in_module) for part in parts), default=_Holds.NOTHING)

        if isinstance(value, torch.Tensor):
            if not value.is_leaf:  # which `deepcopy` refuses
                self._memo[id(value)] = value
            return _Holds.DATA
        if isinstance(value, (np.ndarray, *_GENERATORS)):
            return _Holds.DATA
        if isinstance(value, _TRAINABLE):
            most_in(vars(value).values(), in_module=True)
            return _Holds.DATA
        if isinstance(value, dict):
            return max(most_in([*value, *value.values()]), _Holds.CONTAINERS)
        if isinstance(value, (list, set, deque, bytearray)):
            return max(most_in(value), _Holds.CONTAINERS)
        if isinstance(value, (tuple, frozenset)):
            return most_in(value)
        if isinstance(value, SimpleNamespace):
            return max(most_in(vars(value).values()), _Holds.CONTAINERS)
        if dataclasses.is_dataclass(value) and not isinstance(value, (type, enum.Enum)):
            return most_in(getattr(value, field.name, None) for field in dataclasses.fields(value))
        return _Holds.NOTHING

    def _copy_or_share(self, value: object) -> None:
        known = len(self._memo)
        try:
            copy.deepcopy(value, self._memo)
        except Exception:
            while len(self._memo) > known:  # These copies may be half made.
                self._memo.popitem()
            self._memo[id(value)] = value
