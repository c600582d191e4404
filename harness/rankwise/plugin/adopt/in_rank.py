"""Runs an adopted test in a rank, the way torch's own process would."""

import inspect
import multiprocessing
import unittest
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytest

from rankwise.launch.notes import add_note
from rankwise.patching import patch
from rankwise.plugin.adopt import torch_internals
from rankwise.plugin.adopt.expectations import Expectations
from rankwise.plugin.adopt.hanging_up import HangUp
from rankwise.plugin.adopt.launch import RunAdopted
from rankwise.plugin.adopt.torch_internals import Case
from rankwise.plugin.tasks import TASK
from rankwise.rank.context import this_rank

_NEVER_RUN = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


class _Raised(SystemExit):
    """Carries a test's exception out through `_run`, which expects `run_test` to exit instead."""

    def __init__(self, code: int, error: Exception) -> None:
        super().__init__(code)
        self.error = error


def run_adopted(item: pytest.Function) -> None:
    __tracebackhide__ = True
    rank, task = this_rank("an adopted test"), item.config.stash[TASK]
    if not isinstance(task, RunAdopted):
        raise TypeError(f"an adopted test's ranks need a RunAdopted, not {task!r}")
    task.inheritance.take_on()
    _stop_raising_warnings()
    hang_up = HangUp(task.signal_file)
    rank.observer.expects_failure = Expectations(hang_up.ask_of_others).failure_expected
    # torch's own `run_test` talks to the parent through it. A class may have a copy of that.
    _parents_end, pipe = multiprocessing.Pipe()
    error: BaseException | None = None
    try:
        torch_internals.run_in_rank(item.cls, rank.number, task.arguments, pipe, _run_test)
    except _Raised as raised:
        error = raised.error
    except SystemExit as stop:
        # A class's own copy of torch's `run_test` exits while it handles the real outcome.
        behind = stop.__context__
        reason = torch_internals.skip_reason(stop.code)
        if reason:
            error = behind if isinstance(behind, unittest.SkipTest) else unittest.SkipTest(reason)
        elif stop.code == torch_internals.error_exit_code(item.cls):
            error = behind or stop
        elif stop.code not in (None, 0):
            error = stop
    finally:
        hang_up.when_asked()
    if error:
        raise error


def _run_test(case: Case, name: str) -> None:
    __tracebackhide__ = True
    torch_internals.seed_as_torch_does()
    patch(case, "subTest", _naming_subtest(case.subTest), reason="an error must name its subtest")
    try:
        # torch's wrappers drop what the test returns, so only its kind shows that it would not run.
        if any(is_kind(getattr(type(case), name, None)) for is_kind in _NEVER_RUN):
            raise TypeError(
                f"{name} only makes a coroutine or a generator, so its body would never run. "
                "Make it a plain function, with no `async` or `yield`."
            )
        getattr(case, name)()
        torch_internals.destroy_nccl_group(case)
    except Exception as error:
        raise _Raised(torch_internals.error_exit_code(case), error) from None


def _naming_subtest(subtest: Callable[..., AbstractContextManager[None]]) -> object:
    """As under torch, the first failed subtest ends the test: the ranks may be out of step."""

    @contextmanager
    def named(*message: object, **parameters: object) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            with subtest(*message, **parameters):
                yield
        except Exception as error:
            words = [*map(str, message), *(f"{k}={v!r}" for k, v in parameters.items())]
            add_note(error, f"in subTest({', '.join(words)})")
            raise

    return named


def _stop_raising_warnings() -> None:
    """pytest's filters never reached torch's processes, so a suite may be full of such warnings."""
    filters: Any = warnings.filters
    filters[:] = [each for each in filters if each[0] != "error"]
