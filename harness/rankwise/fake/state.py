"""The interpreter's state that ranks would not share if they were processes.

All of this runs at every handover, so each class saves cheaply and restores only what differs.
Every rank starts from the state in which the driver first gave up the turn.
"""

import contextlib
import ctypes
import logging
import operator
import os
import random
import struct
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rankwise.fake.loggers import follow_loggers
from rankwise.fake.scheduler import DRIVER, RankState

_numpy: Any = np.random  # Its stubs leave out the two functions that swap bit generators.

_COPIED = (list, dict)

# A function that reads a value, and one that writes it.
Setting = tuple[Callable[[], Any], Callable[[Any], object]]


class Settings:
    """Values that are read by one function and written by another."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self._getters = [getter for getter, _ in settings]
        self._setters = [setter for _, setter in settings]
        self._saved: dict[int, list[object]] = {}
        self._initial: list[object] = []
        self._current: list[object] = []

    def leave(self, rank: int) -> None:
        self._current = [getter() for getter in self._getters]
        self._saved[rank] = self._current
        if not self._initial:
            self._initial = self._current

    def enter(self, rank: int) -> None:
        wanted = self._saved.get(rank, self._initial)
        if wanted != self._current:
            # One setting may change another, so each is read again.
            for getter, setter, value in zip(self._getters, self._setters, wanted, strict=True):
                if getter() != value:
                    setter(value)


class Attributes:
    """Attributes of modules and other objects. Each rank gets its own copy of a list or dict."""

    def __init__(self, attributes: Mapping[object, Sequence[str]]) -> None:
        places = [
            (vars(owner), name)
            for owner, names in attributes.items()
            for name in names
            if name in vars(owner)
        ]
        self._namespaces = [namespace for namespace, _ in places]
        self._names = [name for _, name in places]
        self._saved: dict[int, list[object]] = {}
        self._initial: list[object] = []

    def leave(self, rank: int) -> None:
        self._saved[rank] = list(map(dict.get, self._namespaces, self._names))
        if not self._initial:
            self._initial = self._saved[rank]

    def enter(self, rank: int) -> None:
        values = self._saved.get(rank)
        if values is None:
            values = [each.copy() if isinstance(each, _COPIED) else each for each in self._initial]
        # `map` keeps the loop in C.
        list(map(operator.setitem, self._namespaces, self._names, values))


class Snapshots:
    """State that is cheaper to restore than to compare, such as a random generator's."""

    def __init__(self, save: Callable[[], object], restore: Callable[[Any], object]) -> None:
        self._save = save
        self._restore = restore
        self._saved: dict[int, object] = {}

    def leave(self, rank: int) -> None:
        self._saved[rank] = self._save()

    def enter(self, rank: int) -> None:
        self._restore(self._saved.get(rank, self._saved[DRIVER]))


class WarningCaches:
    """Makes modules forget the warnings that one rank ignored or showed, so others get them too."""

    def __init__(self) -> None:
        # The public functions that do this also change the filters.
        self._invalidate: Callable[[], None] = warnings._filters_mutated  # type: ignore[attr-defined]

    def leave(self, rank: int) -> None:
        """There is nothing to save."""

    def enter(self, rank: int) -> None:
        self._invalidate()


def _python_generator() -> Snapshots:
    """`random`'s generator. Its getstate makes 625 objects: half of the cost of a handover.

    So its position and 624 words are copied as memory, once they have been seen to lie where
    CPython keeps them.
    """
    generator: Any = random._inst
    _version, numbers, _spare = generator.getstate()
    *words, position = numbers
    expected = struct.pack("i624I", position, *words)
    offset = object.__basicsize__
    public_way = Snapshots(random.getstate, random.setstate)
    if sys.implementation.name != "cpython":
        return public_way
    if type(generator).__basicsize__ < offset + len(expected):
        return public_way
    memory = (ctypes.c_char * len(expected)).from_address(id(generator) + offset)
    if memory.raw != expected:
        return public_way

    def save() -> tuple[bytes, float | None]:
        return memory.raw, generator.gauss_next

    def restore(state: tuple[bytes, float | None]) -> None:
        memory.raw, generator.gauss_next = state

    return Snapshots(save, restore)


class NumpyGenerator:
    """numpy's global generator, whose get_state and set_state cost more than a whole handover.

    Its bits are copied as memory. The slow way is left for the spare normal deviate that it may
    keep beside them, and for another bit generator.
    """

    _BYTES = 625 * 4  # MT19937's 624 words and its position

    def __init__(self) -> None:
        self._bits = _numpy.get_bit_generator()
        if not isinstance(self._bits, np.random.MT19937):
            self._bits = np.random.MT19937()
        self._memory = (ctypes.c_char * self._BYTES).from_address(self._bits.ctypes.state_address)
        self._saved: dict[int, bytes | tuple[Any, Any]] = {}
        self._draw_normal = np.random.standard_normal

    def leave(self, rank: int) -> None:
        bits = _numpy.get_bit_generator()
        if bits is not self._bits:
            self._saved[rank] = bits, np.random.get_state(legacy=False)
            return
        before = self._memory.raw
        deviate = self._draw_normal()  # `enter` undoes this draw.
        if self._memory.raw != before:
            self._saved[rank] = before
        else:  # It took no bits, so it was the spare.
            state: Any = np.random.get_state(legacy=False)
            self._saved[rank] = bits, {**state, "has_gauss": 1, "gauss": deviate}

    def enter(self, rank: int) -> None:
        saved = self._saved.get(rank, self._saved[DRIVER])
        if isinstance(saved, bytes):
            self._memory.raw = saved
            _numpy.set_bit_generator(self._bits)  # This drops the spare deviate.
        else:
            bits, state = saved
            _numpy.set_bit_generator(bits)
            np.random.set_state(state)


class _Variables(dict[bytes, bytes]):
    """One rank's environment, which notes the names that are set or removed in it."""

    def __init__(self, variables: Mapping[bytes, bytes], varying: set[bytes]) -> None:
        super().__init__(variables)
        self._varying = varying

    def __reduce__(self) -> tuple[type, tuple[dict[bytes, bytes]]]:
        return dict, (dict(self),)

    def __setitem__(self, name: bytes, value: bytes) -> None:
        self._varying.add(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: bytes) -> None:
        self._varying.add(name)
        super().__delitem__(name)


class Environment:
    """`os.environ`, and the real environment behind it that C code and children read."""

    def __init__(self) -> None:
        # Both keep their variables in one dict, `_data`; going through them is 100 times slower.
        self._environ: Any = os.environ
        self._environb: Any = os.environb
        self._saved: dict[int, dict[bytes, bytes]] = {}
        self._varying: set[bytes] = set()  # the names that anybody has changed
        self._use(_Variables(os.environb, self._varying))

    def leave(self, rank: int) -> None:
        self._saved[rank] = self._environ._data

    def enter(self, rank: int) -> None:
        before = self._environ._data
        own = self._saved.get(rank)
        if own is None:
            own = _Variables(self._saved[DRIVER], self._varying)
        self._use(own)
        for name in self._varying.copy():  # a rank's helper thread may add to it at any time
            value = own.get(name)
            if value == before.get(name):
                continue
            if value is None:
                os.unsetenv(name)
            else:
                os.putenv(name, value)

    def _use(self, variables: dict[bytes, bytes]) -> None:
        self._environ._data = self._environb._data = variables


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _change_directory(path: str | None) -> None:
    # A rank's directory may have been deleted while it was not running.
    with contextlib.suppress(FileNotFoundError):
        os.chdir(path or "")


def interpreter_states() -> list[RankState]:
    """Everything of Python's and numpy's that is swapped at a handover."""
    attributes: dict[object, Sequence[str]] = {
        sys: ("stdin", "stdout", "stderr", "excepthook", "unraisablehook", "argv", "path"),
        threading: ("excepthook",),
        # catch_warnings(record=True) records through the last of these.
        warnings: ("filters", "showwarning", "_showwarnmsg_impl"),
    }
    return [
        Attributes(attributes),
        WarningCaches(),
        Settings(
            [
                (_directory, _change_directory),
                (lambda: logging.root.manager.disable, logging.disable),
            ]
        ),
        Environment(),
        follow_loggers(),
        _python_generator(),
        NumpyGenerator(),
    ]
