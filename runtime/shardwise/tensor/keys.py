"""Describe an op's arguments by a key, which is equal for calls that one plan can serve."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch

from shardwise.tensor.torch_private import Op
from shardwise.tensor.wrapper import Wrapper

_NUMBERS = frozenset({bool, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool})
_OPTIONS = frozenset({str, torch.dtype, torch.device, torch.layout, torch.memory_format})


def describe(
    op: Op, args: Iterable[Any], kwargs: dict[str, Any]
) -> tuple[list[Hashable], list[torch.Tensor], list[Any]]:
    """Walk every argument, so that no rule can forget one. Give a key, the tensors and numbers.

    The key has the numbers' types. Their values are for the caller to add, if they matter.
    """
    # An op lives for ever, and its own hash is slow. The default dtype is an unspoken argument:
    # it is the dtype of an integer tensor times 0.5.
    key: list[Hashable] = [id(op), torch.get_default_dtype()]
    tensors: list[torch.Tensor] = []
    numbers: list[Any] = []
    _walk(args, key, tensors, numbers)
    if kwargs:
        key += kwargs
        _walk(kwargs.values(), key, tensors, numbers)
    return key, tensors, numbers


def concrete(value: Any) -> Any:
    """The value of one of torch.compile's symbolic numbers, which specialises the graph on it."""
    match value:
        case torch.SymInt():
            return int(value)
        case torch.SymFloat():
            return float(value)
        case torch.SymBool():
            return bool(value)
    return value


def _walk(
    values: Iterable[Any], key: list[Hashable], tensors: list[torch.Tensor], numbers: list[Any]
) -> None:
    for value in values:
        kind: Any = type(value)
        if kind in _NUMBERS:
            key.append(kind)
            numbers.append(value)
        elif kind in _OPTIONS:
            key.append(value)
        elif isinstance(value, Wrapper):
            key.append(value._spec.key if value._link is None else (value._spec.key, "linked"))
            tensors.append(value)
        elif kind is list or kind is tuple:
            key.append(len(value))
            _walk(value, key, tensors, numbers)
        elif isinstance(value, torch.Tensor):
            layout = (*value.shape, *value.stride()) if value.layout == torch.strided else ()
            key.append((*map(int, layout), value.layout, value.dtype, value.device))
            tensors.append(value)
        else:
            key.append(kind)  # None, or a handle such as a generator
