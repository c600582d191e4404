"""Gives each thread rank its own settings of loggers.

There are hundreds of loggers, so a handover swaps only what the two ranks have touched.
"""

import copy
import functools
import logging

from rankwise.fake.internals import untraced
from rankwise.patching import patch

_SETTINGS = frozenset({"level", "handlers", "propagate", "disabled"})

_Setting = tuple[logging.Logger, str]


class Loggers:
    """A `RankState`. A rank touches a setting by assigning it, and `handlers` by reading it too."""

    def __init__(self) -> None:
        self._initial: dict[_Setting, object] = {}  # as each was before anybody touched it
        self._saved: dict[int, dict[_Setting, object]] = {}
        self._touched: set[_Setting] = set()  # by the running rank
        self._touched_beforehand: set[_Setting] = set()  # by the driver, before any rank ran

    def install(self) -> None:
        @untraced
        def assign(logger: logging.Logger, name: str, value: object) -> None:
            if name in _SETTINGS and name in vars(logger):
                self._touch(logger, name)
            object.__setattr__(logger, name, value)

        @untraced
        def get_handlers(logger: logging.Logger) -> object:
            if "handlers" not in vars(logger):
                raise AttributeError("handlers")
            self._touch(logger, "handlers")
            return vars(logger)["handlers"]

        def set_handlers(logger: logging.Logger, handlers: object) -> None:
            vars(logger)["handlers"] = handlers

        reason = "each rank has its own settings of loggers"
        handlers = property(get_handlers, set_handlers)
        patch(logging.Logger, "__setattr__", assign, reason=reason)
        patch(logging.Logger, "handlers", handlers, reason=reason, new=True)

    def touched(self) -> set[logging.Logger]:
        """The loggers whose settings may have changed since `install`, for the running rank."""
        return {logger for logger, _ in self._touched | self._touched_beforehand}

    def leave(self, rank: int) -> None:
        if not self._saved:  # What the driver has made so far is where every rank starts.
            self._touched_beforehand, self._touched = self._touched, set()
            self._initial.clear()
        # A list, because a rank's helper thread may touch another logger meanwhile.
        touched = list(self._touched)
        self._saved[rank] = {(logger, name): vars(logger)[name] for logger, name in touched}

    def enter(self, rank: int) -> None:
        own = self._saved.get(rank, {})
        levels_differ = False
        for setting in self._touched.union(own):
            value = own[setting] if setting in own else copy.copy(self._initial[setting])
            logger, name = setting
            if name == "level" and logger.level != value:
                levels_differ = True
            vars(logger)[name] = value
        self._touched = set(own)
        if levels_differ:
            # The public way to make loggers forget which levels they found enabled.
            logging.disable(logging.root.manager.disable)

    def _touch(self, logger: logging.Logger, name: str) -> None:
        setting = logger, name
        if setting not in self._initial:
            self._initial[setting] = copy.copy(vars(logger)[name])
        self._touched.add(setting)


@functools.cache
def follow_loggers() -> Loggers:
    """Note what is touched from now on, for the rest of the process's life."""
    loggers = Loggers()
    loggers.install()
    return loggers
