"""Applies the patches of a rank's test only while that rank runs.

A patcher is an object that has made patches, such as `mock.patch(...)` or a `MonkeyPatch`. To lift
it is to undo its patches at a handover, in a way that lets them be applied again.

The private names of `unittest.mock` are all here: it has no public way to see what is patched.
"""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

from rankwise.fake.internals import untraced
from rankwise.patching import patch

ABSENT = object()

# Functions that, called last to first, apply lifted patches again.
Steps = list[Callable[[], object]]
# Undoes one patcher's patches, and adds the steps that apply them again.
Lift = Callable[[Any, Steps], None]

_mock: Any = mock


class _InForce(threading.local):
    """The calling thread's patchers by id, oldest first. Only a rank's own thread hands over."""

    def __init__(self) -> None:
        self.patchers: dict[int, tuple[object, Lift]] = {}


_in_force = _InForce()


def follow(patcher: object, lift: Lift) -> None:
    """Lift a patcher whenever the calling rank hands over, until `forget`."""
    _in_force.patchers[id(patcher)] = patcher, lift


def forget(patcher: object) -> None:
    _in_force.patchers.pop(id(patcher), None)


class Patches:
    """The `RankState` that lifts patchers. It must be outermost, so the others see no patch."""

    def __init__(self) -> None:
        self._lifted: dict[int, Steps] = {}
        _follow_between(_mock._patch, "__enter__", "__exit__", _lift_mock)
        _follow_between(_mock._patch_dict, "_patch_dict", "_unpatch_dict", _lift_mock_dict)

    def leave(self, rank: int) -> None:
        if not _in_force.patchers:
            return
        steps: Steps = []
        self._lifted[rank] = steps
        for patcher, lift in reversed(list(_in_force.patchers.values())):
            lift(patcher, steps)

    def enter(self, rank: int) -> None:
        for step in reversed(self._lifted.pop(rank, ())):
            step()


def lift_attribute(holder: object, name: str, before: object, steps: Steps) -> None:
    """Give an attribute the value that it had before it was patched, which may be `ABSENT`."""
    steps.append(functools.partial(_put_attribute, holder, name, _get_attribute(holder, name)))
    _put_attribute(holder, name, before)


def lift_item(holder: Any, key: object, before: object, steps: Steps) -> None:
    """Do the same for an item of a mapping."""
    if holder is not os.environ:  # which is each rank's own already
        steps.append(functools.partial(_put_item, holder, key, _get_item(holder, key)))
        _put_item(holder, key, before)


def _follow_between(patcher_class: type, start: str, end: str, lift: Lift) -> None:
    """Follow each patcher of a class from its method `start` to its method `end`."""
    apply = getattr(patcher_class, start)
    undo = getattr(patcher_class, end)

    @functools.wraps(apply)
    def apply_and_follow(patcher: object) -> object:
        result = apply(patcher)
        follow(patcher, lift)
        return result

    @functools.wraps(undo)
    def forget_and_undo(patcher: object, *error: object) -> object:
        forget(patcher)
        return undo(patcher, *error)

    reason = "a rank's mocks must not reach the other ranks"
    patch(patcher_class, start, untraced(apply_and_follow), reason=reason)
    patch(patcher_class, end, untraced(forget_and_undo), reason=reason)


def _lift_mock(patcher: Any, steps: Steps) -> None:
    holder, name, before = patcher.target, patcher.attribute, patcher.temp_original
    hides_inherited = (
        not patcher.is_local
        and name in getattr(holder, "__dict__", ())
        and (inspect.isclass(holder) or hasattr(type(holder), name))
    )
    absent = hides_inherited or before is mock.DEFAULT
    lift_attribute(holder, name, ABSENT if absent else before, steps)
    # All ranks enter a decorator's one patcher, where it keeps how to undo itself.
    for note in ("target", "temp_original", "is_local", "_exit_stack"):
        lift_item(vars(patcher), note, ABSENT, steps)
    if hasattr(patcher, "is_started"):  # Python 3.12 and newer refuse to start a patcher twice.
        lift_attribute(patcher, "is_started", False, steps)
    _lift_from_started(patcher, steps)


def _lift_mock_dict(patcher: Any, steps: Steps) -> None:
    holder, before = patcher.in_dict, patcher._original
    if holder is os.environ:
        lift_item(vars(patcher), "_original", None, steps)
    else:
        now = _snapshot(holder)
        for key in {**before, **now}:
            old = before.get(key, ABSENT)
            if now.get(key, ABSENT) is not old:
                lift_item(holder, key, old, steps)
        # Ending the patch restores the whole dict, which must keep what other ranks add meanwhile,
        # such as the modules that they import.
        steps.append(lambda: setattr(patcher, "_original", _snapshot(holder)))
        patcher._original = None
    _lift_from_started(patcher, steps)


def _lift_from_started(patcher: object, steps: Steps) -> None:
    """Keep a patch from the `stop` and `stopall` of other ranks."""
    started = _mock._patch._active_patches
    if patcher in started:
        started.remove(patcher)
        steps.append(functools.partial(started.append, patcher))


def _snapshot(holder: Any) -> dict[object, object]:
    return dict(holder) if hasattr(holder, "keys") else {key: holder[key] for key in holder}


def _get_attribute(holder: object, name: str) -> object:
    # Through a class, getattr would unwrap a static or class method.
    if inspect.isclass(holder):
        return vars(holder).get(name, ABSENT)
    return getattr(holder, name, ABSENT)


def _put_attribute(holder: object, name: str, value: object) -> None:
    if value is not ABSENT:
        setattr(holder, name, value)
    elif _get_attribute(holder, name) is not ABSENT:
        delattr(holder, name)


def _get_item(holder: Any, key: object) -> object:
    return holder[key] if key in holder else ABSENT  # noqa: SIM401 - mock does not require `get`


def _put_item(holder: Any, key: object, value: object) -> None:
    if value is not ABSENT:
        holder[key] = value
    elif key in holder:
        del holder[key]
