"""Gives each thread rank its own copy of what pytest assumes one process has one of."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from rankwise.fake import patches
from rankwise.fake.loggers import follow_loggers
from rankwise.patching import patch
from rankwise.plugin import pytest_internals
from rankwise.plugin.planning import plan_of
from rankwise.plugin.pytest_internals import NO_ASSERTION_HOOKS, AssertionHooks
from rankwise.plugin.rank_process.thread_parameters import OwnParameters
from rankwise.rank import context


def _running() -> int:
    """The number of the rank whose turn it is; -1 outside any rank."""
    return context.running.number if context.running else -1


class _PerRank:
    """An attribute with a value for each rank, made from the one it had when first used."""

    def __init__(self, name: str, fresh: Callable[[Any], object]) -> None:
        self._name, self._table, self._fresh = name, f"{name} by rank", fresh

    def __get__(self, instance: object, owner: type) -> object:
        state = vars(instance)
        try:
            return state[self._table][_running()]
        except KeyError:
            if self._name not in state:
                raise AttributeError(self._name) from None
        value = self._fresh(state[self._name])
        self.__set__(instance, value)
        return value

    def __set__(self, instance: object, value: object) -> None:
        state = vars(instance)
        state.setdefault(self._name, value)
        state.setdefault(self._table, {})[_running()] = value


class _LogRouter(logging.Handler):
    """One handler on the shared loggers, which passes each record to the running rank's own."""

    def __init__(self) -> None:
        super().__init__()
        self._handlers: defaultdict[int, list[logging.Handler]] = defaultdict(list)
        self._beyond_root = pytest_internals.captures_loggers_that_do_not_propagate()
        logging.root.addHandler(self)
        # Before any rank runs: what all ranks have alike costs a handover nothing.
        self._attach(list(logging.root.manager.loggerDict.values()))
        self._loggers = follow_loggers()

    def handle(self, record: logging.LogRecord) -> bool:
        for handler in self._handlers[_running()]:
            if record.levelno >= handler.level:
                handler.handle(record)
        return True

    @contextmanager
    def catching(self, handler: logging.Handler, level: int | None = None) -> Iterator[object]:
        self._attach(self._loggers.touched())
        root = logging.root
        handlers, before = self._handlers[_running()], root.level
        handlers.append(handler)
        if level is not None:
            handler.setLevel(level)
            root.setLevel(min(before, level))
        try:
            yield handler
        finally:
            handlers.remove(handler)
            if level is not None:
                root.setLevel(before)

    def _attach(self, loggers: Iterable[object]) -> None:
        """Be on the loggers that do not reach the root. Each rank has its own handlers on them."""
        if not self._beyond_root:
            return
        for logger in loggers:
            if logger is logging.root or not isinstance(logger, logging.Logger):
                continue
            attached = self in logger.handlers
            if attached and logger.propagate:
                logger.removeHandler(self)
            elif not attached and not logger.propagate:
                logger.addHandler(self)


class ThreadState:
    """A `RankState`. What cannot be an attribute for each rank is swapped at each handover."""

    def __init__(self, session: pytest.Session) -> None:
        reason = "each thread rank runs a test of its own"
        items = (item for item in session.items if isinstance(item, pytest.Function))
        ranked = next(filter(plan_of, items))
        for owner, name, fresh in pytest_internals.attributes_of_a_run(session.config, ranked):
            patch(owner, name, _PerRank(name, fresh), reason=reason, new=True)
        pytest_internals.replace_log_catching(_LogRouter().catching)
        pytest_internals.swap_assertion_hooks(NO_ASSERTION_HOOKS)
        self._pristine: dict[pytest.Item, dict[str, object]] = {}  # attributes, before any run
        self._items: dict[int, tuple[pytest.Item, dict[str, object]]] = {}
        self._assertion_hooks: dict[int, AssertionHooks] = {}
        self._parameters: defaultdict[int, OwnParameters] = defaultdict(OwnParameters)
        self._monkeypatches = _MonkeyPatches()

    def begin(self, rank: int, item: pytest.Function) -> None:
        """Give the rank its own attributes of the item, and its own copy of the parameters."""
        item.__dict__ = dict(self._pristine.setdefault(item, vars(item)))
        self._items[rank] = item, vars(item)
        if hasattr(item, "callspec"):
            own = self._parameters[rank].copy(item.callspec.params, vars(item.module).values())
            item.callspec = dataclasses.replace(item.callspec, params=own)
        self._monkeypatches.forget_undone(rank)

    def leave(self, rank: int) -> None:
        self._assertion_hooks[rank] = pytest_internals.swap_assertion_hooks(NO_ASSERTION_HOOKS)

    def enter(self, rank: int) -> None:
        if rank in self._items:
            item, attributes = self._items[rank]
            item.__dict__ = attributes
        pytest_internals.swap_assertion_hooks(self._assertion_hooks.get(rank, NO_ASSERTION_HOOKS))


class _MonkeyPatches:
    """Applies the changes of a rank's `MonkeyPatch` only while that rank runs."""

    def __init__(self) -> None:
        self._by_rank: defaultdict[int, list[pytest.MonkeyPatch]] = defaultdict(list)
        self._absent = pytest_internals.absent_in_monkeypatch()
        pytest_internals.changes_of(pytest.MonkeyPatch())  # raises now, if it cannot work
        initialise = pytest.MonkeyPatch.__init__

        def initialise_and_follow(monkey: pytest.MonkeyPatch) -> None:
            initialise(monkey)
            self._by_rank[_running()].append(monkey)
            patches.follow(monkey, self._lift)

        reason = "one thread rank's changes must not reach another"
        patch(pytest.MonkeyPatch, "__init__", initialise_and_follow, reason=reason)

    def forget_undone(self, rank: int) -> None:
        for monkey in self._by_rank.pop(rank, ()):
            if any(pytest_internals.changes_of(monkey)):
                self._by_rank[rank].append(monkey)
            else:
                patches.forget(monkey)

    def _lift(self, monkey: pytest.MonkeyPatch, steps: patches.Steps) -> None:
        attributes, items = pytest_internals.changes_of(monkey)
        for lift, changes in ((patches.lift_attribute, attributes), (patches.lift_item, items)):
            for holder, key, before in reversed(changes):
                lift(holder, key, patches.ABSENT if before is self._absent else before, steps)
