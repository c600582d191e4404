"""Starts the attempts of a session's items, with all that the session lends them."""

import itertools
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from rankwise.launch.attempt import Attempt
from rankwise.launch.launcher import TooFewGpus
from rankwise.launch.outcome import Outcome
from rankwise.launch.output import Captured, Live, Output
from rankwise.launch.plan import Plan
from rankwise.launch.supervisor import Audience
from rankwise.launch.trace import Trace
from rankwise.plugin import once, options, pytest_internals
from rankwise.plugin.pytest_process.reuse import CrewPool, PooledCrew
from rankwise.plugin.pytest_process.sources import Source
from rankwise.plugin.pytest_process.terminal import lent_terminal
from rankwise.plugin.pytest_process.trace_files import trace_name
from rankwise.rank.messages import Job
from rankwise.verdict.verdicts import Verdict


class ItemAttempt(NamedTuple):
    """An attempt, and the crew that it took from the pool."""

    attempt: Attempt
    pooled: PooledCrew
    earlier_tests: int  # that those ranks have run
    fresh: bool  # they serve no other attempt, even with `--rank-reuse`


class Starter:
    """Lends an attempt its crew, its folder, its trace and the terminal."""

    def __init__(self, config: pytest.Config, source: Source) -> None:
        self.source = source
        self._config, self._options = config, config.stash[options.KEY]
        self.pool = CrewPool(source, self._options)
        self._serials = itertools.count()
        self._trace_problem = ""

    def start(
        self,
        item: pytest.Item,
        plan: Plan,
        job: Job,
        wide: dict[once.Key, bytes],
        fresh: bool = False,
    ) -> ItemAttempt:
        """`wide` has the values of the `once` fixtures that outlive the test."""
        __tracebackhide__ = True
        try:
            if fresh:
                pooled = self.pool.take_fresh(plan.layout, item)
            else:
                pooled = self.pool.take(plan.layout, item, wide)
        except TooFewGpus as shortage:
            raise self._refusal(str(shortage)) from None
        terminal = partial(lent_terminal, self._config)
        audience = Audience(self.new_output(), self._new_trace(item, plan.size), terminal)
        attempt = Attempt(pooled.crew, job, plan.timeout, plan.check, audience)
        return ItemAttempt(attempt, pooled, pooled.tests, fresh)

    def finish(
        self, started: ItemAttempt, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Outcome:
        """See an attempt to its end. With `--rank-reuse`, its ranks are kept if they can be."""
        attempt, pooled, _, fresh = started

        def give_back(outcome: Outcome) -> Verdict | None:
            if outcome.reusable and pooled.crew.layout.init:
                self.pool.keep(pooled, item, nextitem)
                return None
            return self.pool.dismiss(pooled, attempt.output)

        return attempt.finish(give_back if self._options.reuse and not fresh else None)

    def new_folder(self, item: pytest.Item) -> Path | None:
        """A name under pytest's temporary folder. Nothing is made unless a rank asks for it."""
        base = pytest_internals.base_temp(self._config)
        name = re.sub(r"\W", "_", item.name)[:30]
        return base / f"{name}{next(self._serials)}" if base else None

    def new_output(self) -> Output:
        live = self._config.getoption("capture", "no") in ("no", "tee-sys")
        return Live() if live else Captured()

    def notices(self) -> list[str]:
        """What the session's summary should say of how attempts were run."""
        notices = [self._trace_problem] if self._trace_problem else []
        reason = self.source.why_not_forked
        if reason:
            notices.append(f"ranks started as clean interpreters, which is slower, as {reason}.")
        return notices

    def close(self) -> None:
        try:
            self.pool.close()
        finally:
            self.source.close()

    def _new_trace(self, item: pytest.Item, size: int) -> Trace | None:
        folder = self._options.trace
        if folder is None:
            return None

        def note_problem(error: OSError) -> None:
            self._trace_problem = f"traces in {folder} are missing or cut short: {error.strerror}."

        return Trace(folder / trace_name(item.nodeid), size, note_problem)

    def _refusal(self, shortage: str) -> BaseException:
        if self._options.require_devices:
            return pytest.fail.Exception(f"{shortage} (--rank-require-devices)", pytrace=False)
        return pytest_internals.skip_at_the_test(shortage)
