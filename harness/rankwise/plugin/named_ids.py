"""The ranked items that a session asks for by id: as arguments, or as the last run's failures.

An id says its backend and size, so such an item is made even if the options would not make it.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from rankwise.backends import BACKENDS, Backend
from rankwise.plugin import options

_PLAN_ID = re.compile(rf"[\[-]({'|'.join(map(re.escape, BACKENDS))})-([1-9]\d*)ranks(?=[\]-])")


class NamedId(NamedTuple):
    """One item's id."""

    file: str  # a full path, the start of a node id, or empty for any file
    name: str  # all that follows the file
    backend: Backend
    size: int


class _Request(NamedTuple):
    """What the session was started with."""

    arguments: tuple[str, ...]
    last_failed: bool


_REQUEST = pytest.StashKey[_Request]()
_KEY = pytest.StashKey[dict[str, list[NamedId]]]()  # by the name without its brackets


def of_test(config: pytest.Config, path: os.PathLike[str], nodeid: str) -> list[NamedId]:
    """Those of one test function or method. `nodeid` is its own, or that of any of its items."""
    file, _, name = nodeid.partition("::")
    candidates = _by_test(config).get(name.partition("[")[0], ())
    return [each for each in candidates if each.file in (os.fspath(path), file, "")]


def is_named(item: pytest.Item) -> bool:
    name = _without_suffix(item.nodeid.partition("::")[2])
    return any(each.name == name for each in of_test(item.config, item.path, item.nodeid))


def note_request(config: pytest.Config) -> _Request:
    """A clean interpreter calls this early, as it goes on to change both."""
    last_failed = config.getoption("lf", False) or config.getoption("failedfirst", False)
    return config.stash.setdefault(_REQUEST, _Request(tuple(map(str, config.args)), last_failed))


def _by_test(config: pytest.Config) -> dict[str, list[NamedId]]:
    if _KEY in config.stash:
        return config.stash[_KEY]
    request, chosen = note_request(config), config.stash[options.KEY]
    ids = list(_arguments(config, request.arguments))
    if chosen.attach:  # the size is torchrun's, and only rank 0 has the session's cache
        ids = [each for each in ids if (each.size,) == chosen.sizes]
    elif request.last_failed:
        ids += _last_failures(config)
    by_test = config.stash.setdefault(_KEY, {})
    for each in ids:
        by_test.setdefault(each.name.partition("[")[0], []).append(each)
    return by_test


def _arguments(config: pytest.Config, arguments: tuple[str, ...]) -> Iterator[NamedId]:
    for argument in arguments:
        file, _, name = argument.partition("::")
        path = os.path.abspath(config.invocation_params.dir / file)
        yield from _parse(path if os.path.exists(path) else "", name)  # --pyargs names a module


def _last_failures(config: pytest.Config) -> Iterator[NamedId]:
    """A size or backend that was typed beside `--lf` narrows it, as `-k` would."""
    chosen = config.stash[options.KEY]
    sizes = chosen.sizes if _was_typed(config, "size_ranges") else None
    backends = chosen.backends if _was_typed(config, "default_backends") else None
    for nodeid in config.cache.get("cache/lastfailed", {}):
        file, _, name = nodeid.partition("::")
        for each in _parse(file, name):
            if (sizes and each.size not in sizes) or (backends and each.backend not in backends):
                continue
            yield each


def _was_typed(config: pytest.Config, field: str) -> bool:
    """Not if it is in `addopts`, which only gives the project's default."""
    typed = options.on_command_line(config, options.OPTIONS[field])
    flag = options.OPTIONS[field].flag
    return bool(typed) and not any(word.startswith(flag) for word in config.getini("addopts"))


def _parse(file: str, name: str) -> Iterator[NamedId]:
    """Every reading, as a parameter's own id may look like a plan's."""
    for backend_name, size in _PLAN_ID.findall(name):
        yield NamedId(file, _without_suffix(name), BACKENDS[backend_name], int(size))


def _without_suffix(name: str) -> str:
    """xdist's `loadgroup` adds the group after the brackets."""
    return name[: name.rfind("]") + 1]
