"""Find and replace the tensors in a module's inputs and outputs."""

import copy
import dataclasses
import enum
import numbers
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch

_PLAIN = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each tensor, and to each object that might hide one.

    A container is copied if something in it changed, and else is returned as it is.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, dict | UserDict):
        return _replace(function, value, dict(value), type(value).__setitem__)
    if isinstance(value, list):
        return _replace(function, value, dict(enumerate(value)), type(value).__setitem__)
    if isinstance(value, tuple):
        items = [map_leaves(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return _replace(function, value, fields, object.__setattr__)
    return function(value)


def _replace(
    function: Callable[[Any], Any], value: Any, items: dict[Any, Any], assign: Callable[..., None]
) -> Any:
    result = value
    for key, old in items.items():
        new = map_leaves(function, old)
        if new is not old:
            result = copy.copy(value) if result is value else result
            assign(result, key, new)
    return result
