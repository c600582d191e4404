"""Passes the ranks' subtests, warnings and snapshots on to the session, each of them once."""

import sys
import warnings
from collections import Counter
from contextlib import suppress

import pytest

from rankwise.launch import snapshots
from rankwise.launch.supervisor import Remarks
from rankwise.plugin.pytest_process import merging
from rankwise.plugin.pytest_process.terminal import lent_terminal
from rankwise.plugin.tasks import SubtestEnded, Warned
from rankwise.rank.snapshots import Snapshot


def pass_on(item: pytest.Item, remarks: Remarks) -> None:
    for by_rank in _subtests(remarks):
        report = merging.merged_subtest(item, by_rank)
        with lent_terminal(item.config):
            item.ihook.pytest_runtest_logreport(report=report)
    for remark in dict.fromkeys(remark for _, remark in remarks):
        if isinstance(remark, Warned):
            _record_warning(item, remark)
        elif isinstance(remark, Snapshot):
            snapshots.keep(remark, item.nodeid)


def _subtests(remarks: Remarks) -> list[dict[int, bytes]]:
    """Each subtest's reports, by rank. Subtests with one description pair up in order."""
    subtests: dict[tuple[str, int], dict[int, bytes]] = {}
    repeats: Counter[tuple[int, str]] = Counter()
    for rank, remark in remarks:
        if isinstance(remark, SubtestEnded):
            repeats[rank, remark.description] += 1
            key = remark.description, repeats[rank, remark.description]
            subtests.setdefault(key, {})[rank] = remark.report
    return list(subtests.values())


def _record_warning(item: pytest.Item, warned: Warned) -> None:
    message = _rebuild(warned)
    record = warnings.WarningMessage(message, type(message), warned.file, warned.line)
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": record,
            "nodeid": item.nodeid,
            "when": "runtest",
            "location": None,
        }
    )


def _rebuild(warned: Warned) -> Warning:
    """As its own class, if this process has that."""
    module, name = warned.category
    category: object = sys.modules.get(module)
    for part in name.split("."):
        category = getattr(category, part, None)
    if isinstance(category, type) and issubclass(category, Warning):
        with suppress(Exception):  # it may take other arguments than a text
            return category(warned.message)
    return UserWarning(f"{name}: {warned.message}")
