"""Adopts the tests whose own launcher starts ranks with `multiprocessing`.

Such a test runs as it would have. Its report changes only if its ranks' calls have a verdict.
"""

import os
import sys
from collections.abc import Generator

import pytest

from rankwise.launch.children.warm import WarmStarts
from rankwise.launch.children.watcher import Review, Watcher
from rankwise.launch.outcome import Finding
from rankwise.plugin import options, reports
from rankwise.plugin.adopt import tally, torch_internals
from rankwise.plugin.pytest_process import merging, reproduce, summary
from rankwise.verdict.text import paragraphs
from rankwise.verdict.verdicts import Verdict


class Children:
    """A pytest plugin. It is made before the session starts, when a conftest may start a pool."""

    def __init__(self, config: pytest.Config) -> None:
        chosen = config.stash[options.KEY]
        self._pid = os.getpid()
        self._watcher = Watcher(options.given_timeout(config), chosen.strict)
        forks = chosen.start != "spawn" and sys.platform == "linux"
        self._warm = WarmStarts() if forks else None
        self._outside_tests: list[str] = []  # notices

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, parent: pytest.Collector) -> None:
        """The first test file is about to be imported, which leaves a core free for seconds.

        Under xdist none is free. Virtual GPUs must be installed before anything uses torch.
        """
        config = parent.config
        if config.option.collectonly or config.stash[options.KEY].virtual_gpus:
            return
        imports_are_done = "torch._dynamo" in sys.modules
        if self._warm and not (imports_are_done or hasattr(config, "workerinput")):
            self._warm.start_early()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if os.getpid() == self._pid:
            verdict = self._watcher.review(passed=True).verdict
            if verdict:
                self._outside_tests.append(f"before {item.nodeid}, and in no test, {verdict}")
        if self._warm:
            module = getattr(item, "module", None)
            self._warm.test_module = module.__name__ if module else ""
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if os.getpid() != self._pid:  # one of our own ranks
            return report
        review = self._watcher.review(passed=not report.failed)
        tally.note(report, item, review.watched, review.missed)
        if call.when == "setup" and not tally.is_ranked(item):
            merging.forget_failure(item)  # a plugin may run the item again
        if review.verdict and (review.forced or not _failed_as_expected(report)):
            _give_verdict(item, call, report, review.verdict, review.forced)
        for notice in self._notices(item, review):
            summary.add_notice(report, notice)
        return report

    def pytest_unconfigure(self) -> None:
        if self._warm:
            self._warm.close()
        self._watcher.close()

    def _notices(self, item: pytest.Item, review: Review) -> list[str]:
        notices = list(self._warm.slow_starts) if self._warm else []
        notices += self._outside_tests
        if review.excused:
            notices.append(
                f"{item.nodeid} passed after seeing its ranks fail, so this was taken as meant: "
                f"{review.excused.headline}."
            )
        if review.overlooked:
            notices.append(
                f"{item.nodeid} passed without looking at its ranks' exit codes, which hid this: "
                f"{review.overlooked.headline}"
            )
        return notices


def _failed_as_expected(report: pytest.TestReport) -> bool:
    return report.skipped and hasattr(report, "wasxfail")


def _give_verdict(
    item: pytest.Item,
    call: pytest.CallInfo[None],
    report: pytest.TestReport,
    verdict: Verdict,
    forced: bool,
) -> None:
    command = reproduce.item_command(item)
    merging.note_failure(item, Finding.of(verdict), command)
    report.user_properties = list(item.user_properties)
    closing = f"reproduce: {command}"
    if forced:
        torch_internals.skip_rest_of_class(getattr(item, "cls", None))
    add_section = getattr(report.longrepr, "addsection", None)
    if report.failed and verdict.kind in ("error", "crash") and add_section and not forced:
        # The launcher has shown the traceback, in the exception that the test knows.
        add_section("ranks", paragraphs(verdict.headline, verdict.body, closing))
        return
    described = reports.describe_failure(item, verdict, closing)
    if report.failed and not forced:
        described["sections"].append(("the test's own failure", report.longreprtext, "-"))
    report.longrepr = merging.failure_of(item, call, described)
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)
