"""Gives each thread rank its own copy of what pytest assumes one process has one of."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from rankwise.fake import patches
from rankwise.plugin import pytest_internals
from rankwise.plugin.rank_process.thread_parameters import OwnParameters
from rankwise.rank import context


def _running() -> int:
    return context.running.number if context.running else -1


class _PerRank:
    """An attribute with a value for each rank, made from the one it had when first used."""

    def __init__(self, name: str, fresh: Callable[[Any], object]) -> None:
        self._name, self._table, self._fresh = name, f"{name} by rank", fresh

    def __get__(self, instance: object, owner: type) -> Any:
        state = vars(instance)
        values, rank = state.setdefault(self._table, {}), _running()
        if rank not in values:
            if self._name not in state:
                raise AttributeError(self._name)
            values[rank] = self._fresh(state[self._name])
        return values[rank]

    def __set__(self, instance: object, value: object) -> None:
        state = vars(instance)
        state.setdefault(self._name, value)
        state.setdefault(self._table, {})[_running()] = value


class _LogRouter(logging.Handler):
    """One handler on the shared loggers, which passes each record to the running rank's own."""

    def __init__(self) -> None:
        super().__init__()
        self._handlers: defaultdict[int, list[logging.Handler]] = defaultdict(list)
        self._loggers_seen = 0
        logging.root.addHandler(self)

    def handle(self, record: logging.LogRecord) -> bool:
        for handler in self._handlers[_running()]:
            if record.levelno >= handler.level:
                handler.handle(record)
        return True

    @contextmanager
    def catching(self, handler: logging.Handler, level: int | None = None) -> Iterator[object]:
        root, loggers = logging.root, logging.root.manager.loggerDict
        if len(loggers) != self._loggers_seen:
            self._loggers_seen = len(loggers)
            for logger in loggers.values():
                if isinstance(logger, logging.Logger) and not logger.propagate:
                    logger.addHandler(self)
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


class ThreadState:
    """A `RankState`. What cannot be an attribute for each rank is swapped at each handover."""

    def __init__(self, config: pytest.Config) -> None:
        for owner, name, fresh in pytest_internals.attributes_of_a_run(config):
            setattr(owner, name, _PerRank(name, fresh))
        pytest_internals.replace_log_catching(_LogRouter().catching)
        self._pristine: dict[pytest.Item, dict[str, Any]] = {}
        self._items: dict[int, tuple[pytest.Item, dict[str, Any]]] = {}
        self._assertion_hooks: dict[int, tuple[Any, Any, Any]] = {}
        self._patches: defaultdict[int, list[pytest.MonkeyPatch]] = defaultdict(list)
        self._parameters: defaultdict[int, OwnParameters] = defaultdict(OwnParameters)
        self._follow_monkeypatches()

    def begin(self, rank: int, item: pytest.Function) -> None:
        _ = item.location  # which is cached: in the pristine state, it serves every rank
        item.__dict__ = dict(self._pristine.setdefault(item, vars(item)))
        self._items[rank] = item, vars(item)
        if hasattr(item, "callspec"):
            own = self._parameters[rank].copy(item.callspec.params, vars(item.module).values())
            item.callspec = dataclasses.replace(item.callspec, params=own)
        for patch in self._patches.pop(rank, ()):
            if any(pytest_internals.changes_of(patch)):
                self._patches[rank].append(patch)
            else:
                patches.forget(patch)

    def leave(self, rank: int) -> None:
        self._assertion_hooks[rank] = pytest_internals.swap_assertion_hooks((None, None, None))

    def enter(self, rank: int) -> None:
        if rank in self._items:
            item, state = self._items[rank]
            item.__dict__ = state
        pytest_internals.swap_assertion_hooks(self._assertion_hooks.get(rank, (None, None, None)))

    def _follow_monkeypatches(self) -> None:
        initialise = pytest.MonkeyPatch.__init__

        def initialise_and_note(patch: pytest.MonkeyPatch) -> None:
            initialise(patch)
            self._patches[_running()].append(patch)
            patches.follow(patch, _lift_monkeypatch)

        setattr(pytest.MonkeyPatch, "__init__", initialise_and_note)  # noqa: B010


def _lift_monkeypatch(patch: pytest.MonkeyPatch, steps: patches.Steps) -> None:
    attributes, items = pytest_internals.changes_of(patch)
    for lift, changes in ((patches.lift_attribute, attributes), (patches.lift_item, items)):
        for holder, key, before in reversed(changes):
            absent = before is pytest_internals.ABSENT
            lift(holder, key, patches.ABSENT if absent else before, steps)
