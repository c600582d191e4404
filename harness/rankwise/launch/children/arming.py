"""Runs in each child, and has it report the worlds that it joins. Nothing here imports torch.

A child that makes no group must behave as it would have, so nothing is observed before it does.
"""

import functools
import importlib
import sys
from multiprocessing.process import BaseProcess
from types import ModuleType

from rankwise.importing import after_import
from rankwise.launch.children import internals
from rankwise.patching import patch
from rankwise.rank.child_messages import Terms

_SETTING = "rankwise"
_CHILD = "rankwise.rank.child"  # it imports torch


class _Armed:
    """A new interpreter arms itself by unpickling this, before it imports the test's modules."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        _install()

    def __reduce__(self) -> tuple[type, tuple[Terms]]:
        return _Armed, (self.terms,)


def arm(process: BaseProcess, terms: Terms) -> None:
    """Call it in the parent, before the process is started."""
    internals.settings_of(process)[_SETTING] = _Armed(terms)
    if "torch" in sys.modules:
        _load_child()  # once, and not in each fork


@functools.cache
def _install() -> None:
    internals.around_bootstrap(_enter)


def _enter(process: BaseProcess) -> None:
    armed = internals.settings_of(process).get(_SETTING)
    if not isinstance(armed, _Armed):
        return
    after_import("torch", lambda _: _join_worlds(armed.terms))
    run = process.run

    def run_and_report() -> None:
        try:
            run()
        except BaseException as error:
            _report_end(error)
            raise
        _report_end(None)

    patch(process, "run", run_and_report, reason="the watcher must know how a rank ended")


@functools.cache
def _load_child() -> ModuleType | None:
    try:
        return importlib.import_module(_CHILD)
    except (ImportError, AttributeError):  # The child runs all the same, and is not adopted.
        return None


def _join_worlds(terms: Terms) -> None:
    child = _load_child()
    if child:
        child.join_worlds(terms)


def _report_end(error: BaseException | None) -> None:
    child = sys.modules.get(_CHILD)
    if child is None:
        return
    if isinstance(error, SystemExit):
        # A launcher exits while it handles the function's own exception.
        error = (error.__context__ or error) if error.code else None
    if error:
        child.note_error(error)
    child.note_return()
