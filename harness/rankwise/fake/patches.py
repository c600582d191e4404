"""Makes a patch the own of the rank that applied it, by lifting it while other ranks run.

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

ABSENT = object()

# Undoes one patch, and adds to the list the steps that, taken last to first, apply it again.
Steps = list[Callable[[], object]]
Lift = Callable[[Any, Steps], None]

_mock: Any = mock


class _InForce(threading.local):
    """The calling thread's patches by id, oldest first. Only a rank's own thread hands over."""

    def __init__(self) -> None:
        self.patches: dict[int, tuple[object, Lift]] = {}


_in_force = _InForce()


def follow(patch: object, lift: Lift) -> None:
    _in_force.patches[id(patch)] = patch, lift


def forget(patch: object) -> None:
    _in_force.patches.pop(id(patch), None)


class Patches:
    """A `RankState`. It must be the outermost, so that the others see nothing patched."""

    def __init__(self) -> None:
        self._lifted: dict[int, Steps] = {}
        _follow_between(_mock._patch, "__enter__", "__exit__", _lift_mock)
        _follow_between(_mock._patch_dict, "_patch_dict", "_unpatch_dict", _lift_mock_dict)

    def leave(self, rank: int) -> None:
        if patches := _in_force.patches:
            steps = self._lifted[rank] = []
            for patch, lift in reversed(list(patches.values())):
                lift(patch, steps)

    def enter(self, rank: int) -> None:
        for step in reversed(self._lifted.pop(rank, ())):
            step()


def lift_attribute(holder: object, name: str, before: object, steps: Steps) -> None:
    steps.append(functools.partial(_put_attribute, holder, name, _get_attribute(holder, name)))
    _put_attribute(holder, name, before)


def lift_item(holder: Any, key: object, before: object, steps: Steps) -> None:
    if holder is not os.environ:  # which is each rank's own already
        steps.append(functools.partial(_put_item, holder, key, _get_item(holder, key)))
        _put_item(holder, key, before)


def _follow_between(patcher: type, start: str, end: str, lift: Lift) -> None:
    apply, undo = getattr(patcher, start), getattr(patcher, end)

    @functools.wraps(apply)
    def apply_and_follow(patch: object) -> object:
        result = apply(patch)
        follow(patch, lift)
        return result

    @functools.wraps(undo)
    def forget_and_undo(patch: object, *error: object) -> object:
        forget(patch)
        return undo(patch, *error)

    setattr(patcher, start, untraced(apply_and_follow))
    setattr(patcher, end, untraced(forget_and_undo))


def _lift_mock(patch: Any, steps: Steps) -> None:
    holder, name, before = patch.target, patch.attribute, patch.temp_original
    hides_inherited = (
        not patch.is_local
        and name in getattr(holder, "__dict__", ())
        and (inspect.isclass(holder) or hasattr(type(holder), name))
    )
    absent = hides_inherited or before is mock.DEFAULT
    lift_attribute(holder, name, ABSENT if absent else before, steps)
    # All ranks enter a decorator's one patcher, where it keeps how to undo itself.
    for note in ("target", "temp_original", "is_local", "_exit_stack"):
        lift_item(vars(patch), note, ABSENT, steps)
    _lift_from_started(patch, steps)


def _lift_mock_dict(patch: Any, steps: Steps) -> None:
    holder, before = patch.in_dict, patch._original
    if holder is os.environ:
        lift_item(vars(patch), "_original", None, steps)
    else:
        now = _snapshot(holder)
        for key in {**before, **now}:
            if now.get(key, ABSENT) is not (old := before.get(key, ABSENT)):
                lift_item(holder, key, old, steps)
        # Ending the patch restores the whole dict, which must keep what other ranks add meanwhile,
        # such as the modules that they import.
        steps.append(lambda: setattr(patch, "_original", _snapshot(holder)))
        patch._original = None
    _lift_from_started(patch, steps)


def _lift_from_started(patch: object, steps: Steps) -> None:
    """Keep a patch from the `stop` and `stopall` of other ranks."""
    started = _mock._patch._active_patches
    if patch in started:
        started.remove(patch)
        steps.append(functools.partial(started.append, patch))


def _snapshot(holder: Any) -> dict[object, object]:
    return dict(holder) if hasattr(holder, "keys") else {key: holder[key] for key in holder}


def _get_attribute(holder: object, name: str) -> object:
    # Through a class, getattr would unwrap a static or class method.
    return (
        vars(holder).get(name, ABSENT) if inspect.isclass(holder) else getattr(holder, name, ABSENT)
    )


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
