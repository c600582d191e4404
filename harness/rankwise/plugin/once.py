"""Fixtures that run in the pytest process, and reach the ranks as a value."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import pytest

from rankwise.launch import pickling
from rankwise.plugin import pytest_internals

Function = TypeVar("Function", bound=Callable[..., Any])
Key = tuple[str, str]  # where a fixture is defined, and its name

_MARK = "_rankwise_once"


def once(fixture: Function) -> Function:
    """Run a fixture in the pytest process, at its own scope, and send the ranks its value.

    It goes below `@pytest.fixture`. Use it for a server or a download.
    """
    if not inspect.isfunction(fixture) or pytest_internals.is_fixture(fixture):
        raise TypeError(
            f"@rankwise.once takes a plain function, not {fixture!r}. "
            "Put it below @pytest.fixture, with no parentheses."
        )
    setattr(fixture, _MARK, True)
    return fixture


def is_once(definition: pytest_internals.FixtureDef[Any]) -> bool:
    return getattr(definition.func, _MARK, False) is True


def key_of(definition: pytest_internals.FixtureDef[Any]) -> Key:
    return definition.baseid, definition.argname


def set_up(item: pytest.Function) -> tuple[dict[Key, bytes], dict[Key, bytes]]:
    """The pickled values of an item's `once` fixtures: all, and those wider than the test."""
    values, wide = {}, {}
    for definition in filter(is_once, pytest_internals.fixtures_of(item)):
        value = pytest_internals.fixture_value(item, definition.argname)
        what = f"the value of the @rankwise.once fixture {definition.argname!r}"
        try:
            pickled = pickling.dumps(value, what, "Return an address or a path instead.")
        except TypeError as error:
            pickled = pickling.dumps(_Unsendable(str(error)), what, "")
        values[key_of(definition)] = pickled
        if definition.scope != "function":
            wide[key_of(definition)] = pickled
    return values, wide


def refuse_unforeseen(name: str) -> NoReturn:
    _refuse(
        f"the @rankwise.once fixture {name!r} was not set up before the ranks started. "
        "Name it as an argument of the test, or of a fixture with another name."
    )


class _Unsendable:
    """Stands for a value that cannot be pickled, and fails the rank that unpickles it.

    A value that only another `once` fixture needs is never unpickled, so it may be anything.
    """

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse, (self._problem,)


def _refuse(problem: str) -> NoReturn:
    pytest.fail(problem, pytrace=False)
