"""Put a module's extra state together again, from the values that version 1 has of it.

Torch stores each value within dicts and lists by its place. That makes strings of the keys, and
leaves nothing of an empty dict or of a dict's class. The module's current value tells those.
"""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from shardwise.state.storage import Place

_Branches = dict[Any, dict[Place, Any]]


def is_hollow(value: object) -> bool:
    """Whether torch stores nothing of it. An empty list is stored, as one value."""
    if isinstance(value, Mapping):
        return all(map(is_hollow, value.values()))
    return isinstance(value, list) and bool(value) and all(map(is_hollow, value))


def unflatten(name: str, values: Mapping[Place, Any], current: object) -> Any:
    """The stored `values`, by their places within `name`, in containers like `current`'s."""
    if () in values:
        return values[()]
    if not values:
        return copy.deepcopy(current) if is_hollow(current) else {}
    branches: _Branches = {}
    for place, value in values.items():
        branches.setdefault(place[0], {})[place[1:]] = value
    if all(isinstance(step, int) for step in branches):
        return _list(name, branches, current if isinstance(current, list) else [])
    return _mapping(name, branches, current if isinstance(current, Mapping) else {})


def _list(name: str, branches: _Branches, current: list[Any]) -> list[Any]:
    length = max(branches) + 1
    while length < len(current) and is_hollow(current[length]):
        length += 1
    items = dict(enumerate(current))
    return [
        unflatten(f"{name}.{index}", branches.get(index, {}), items.get(index))
        for index in range(length)
    ]


def _mapping(name: str, branches: _Branches, current: Mapping[Any, Any]) -> Mapping[Any, Any]:
    result = copy.deepcopy(current) if isinstance(current, MutableMapping) else {}
    result.clear()
    for key, item in current.items():
        values = branches.pop(str(key), {})
        if values or is_hollow(item):
            result[key] = unflatten(f"{name}.{key}", values, item)
        elif isinstance(item, Mapping):
            raise ValueError(
                f"The checkpoint has nothing of {name}.{key}, and version 1 does not say whether "
                "it was empty or absent. Nothing was loaded. Empty or remove it in the module."
            )
    for key, values in branches.items():
        if key.removeprefix("-").isdigit():
            raise ValueError(
                f"Version 1 does not say whether the key of {name}.{key} was a number or a string. "
                "Nothing was loaded. First give the module's extra state that key, with any value."
            )
        result[key] = unflatten(f"{name}.{key}", values, None)
    return result
