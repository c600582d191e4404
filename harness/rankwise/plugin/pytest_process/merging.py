"""Makes one report a phase, and one of each warning and subtest, out of all the ranks'."""

import sys
import warnings
from collections import Counter
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import pytest

from rankwise.launch import snapshots
from rankwise.launch.output import by_ranks
from rankwise.launch.prompts import Terminal
from rankwise.launch.supervisor import Supervisor
from rankwise.plugin import reports
from rankwise.plugin.reports import Packed
from rankwise.plugin.tasks import SubtestEnded, Warned
from rankwise.rank.snapshots import Snapshot
from rankwise.verdict.events import PHASES, Phase, PhaseEnded
from rankwise.verdict.text import name_ranks
from rankwise.verdict.verdicts import Verdict

_PROPERTIES = ("rank_failure", "rank_blamed", "rank_reproduce")
_SEVERITY = ("passed", "skipped", "failed")
# A report's own fields. Any other was added by a plugin in the rank, and is carried over.
_FIELDS = reports.OF_THE_ITEM | {"sections", "user_properties"}


class Finding(NamedTuple):
    """Why a test did not simply pass: a verdict, or a rank's skip."""

    phase: Phase
    verdict: Verdict | None
    end: PhaseEnded | None = None


def find(supervisor: Supervisor, until: Phase = "teardown") -> Finding | None:
    if supervisor.ruling is None:
        return None
    phases = PHASES[: PHASES.index(until) + 1]
    if isinstance(verdict := supervisor.ruling, Verdict) and verdict.phase != "teardown":
        return Finding(verdict.phase, verdict, verdict.lead) if verdict.phase in phases else None
    if isinstance(verdict, Verdict) and until == "teardown":
        return Finding("teardown", verdict, verdict.lead)
    ends = [end for p in supervisor.judge.ranks if (end := p.failure("skipped", "xfailed"))]
    end = min(ends, key=lambda end: PHASES.index(end.phase), default=None)
    return Finding(end.phase, None, end) if end and end.phase in phases else None


def forget_failure(item: pytest.Item) -> None:
    item.user_properties[:] = [each for each in item.user_properties if each[0] not in _PROPERTIES]


def note_failure(item: pytest.Item, finding: Finding, command: str) -> None:
    """On the item, as JUnit takes its properties from the teardown's report."""
    expected = finding.end is not None and finding.end.outcome == "xfailed"
    if finding.verdict and not expected and "rank_failure" not in dict(item.user_properties):
        values = finding.verdict.kind, ",".join(map(str, finding.verdict.blamed)), command
        item.user_properties.extend(zip(_PROPERTIES, values, strict=True))


def merged_report(
    item: pytest.Item,
    supervisor: Supervisor,
    call: pytest.CallInfo[None],
    phase: Phase,
    finding: Finding | None,
    closing: str,
) -> pytest.TestReport:
    by_rank = _reports_of(supervisor, phase)
    packed = list(by_rank.values())
    for data in packed:
        for name, value in data["user_properties"]:
            if (name, value) not in item.user_properties:
                item.user_properties.append((name, value))
    if finding is None:
        # A rank that did not pass here only felt the effects of an earlier phase's failure.
        ranks = supervisor.judge.ranks
        clean = (data for r, data in by_rank.items() if ranks[r].ended[phase].outcome == "passed")
        chosen = max(clean, key=lambda data: _SEVERITY.index(data["outcome"]), default={})
    else:
        chosen = (finding.end and reports.unpack(finding.end.payload)) or {"outcome": "failed"}
    blank: pytest.CallInfo[None] = pytest.CallInfo.from_call(lambda: None, call.when)
    own = pytest.TestReport.from_item_and_call(item, blank)
    data = item.config.hook.pytest_report_to_serializable(config=item.config, report=own)
    data.update({key: value for key, value in chosen.items() if key not in _FIELDS})
    data.update(start=call.start, stop=call.stop, duration=_duration(packed, call, finding))
    if finding and finding.verdict:
        data["longrepr"] = reports.describe_failure(item, finding.verdict, closing)
    return reports.restore(item.config, data)


def add_sections(item: pytest.Item, supervisor: Supervisor, phase: Phase) -> None:
    """Attach what the ranks have printed and logged since the last report."""
    prefix = "teardown " if phase == "teardown" else ""
    for stream, ranks, text in supervisor.output.take():
        item.add_report_section(f"{prefix}{ranks}", stream, text)
    for when in PHASES[2:] if phase == "teardown" else PHASES[:2]:
        packed = _reports_of(supervisor, when)
        logs = {r: dict(data["sections"]).get(f"Captured log {when}") for r, data in packed.items()}
        for ranks, text in by_ranks({rank: log for rank, log in logs.items() if log}):
            item.add_report_section(f"{when} {ranks}", "log", text)


def pass_on_remarks(item: pytest.Item, supervisor: Supervisor, terminal: Terminal) -> None:
    remarks, supervisor.remarks = supervisor.remarks, []
    subtests: dict[tuple[str, int], dict[int, bytes]] = {}
    repeats: Counter[tuple[int, str]] = Counter()
    for rank, remark in remarks:
        if isinstance(remark, SubtestEnded):
            repeats[rank, remark.description] += 1
            key = remark.description, repeats[rank, remark.description]
            subtests.setdefault(key, {})[rank] = remark.report
    for by_rank in subtests.values():
        report = _merged_subtest(item, by_rank)
        with terminal():
            item.ihook.pytest_runtest_logreport(report=report)
    for remark in dict.fromkeys(said for _, said in remarks if not isinstance(said, SubtestEnded)):
        if isinstance(remark, Warned):
            _record_warning(item, remark)
        elif isinstance(remark, Snapshot):
            snapshots.keep(remark, item.nodeid)


def _reports_of(supervisor: Supervisor, phase: str) -> dict[int, Packed]:
    ends = ((r, end) for r, p in enumerate(supervisor.judge.ranks) for end in p.ended.values())
    return {
        r: data for r, end in ends if end.phase == phase and (data := reports.unpack(end.payload))
    }


def _duration(packed: list[Packed], call: pytest.CallInfo[None], finding: Finding | None) -> float:
    """The slowest rank's. The setup includes starting the ranks, and a hang lasts until its end."""
    slowest = max((float(data["duration"]) for data in packed), default=0.0)
    return max(slowest, call.duration) if finding or call.when == "setup" else slowest


def _merged_subtest(item: pytest.Item, by_rank: dict[int, bytes]) -> pytest.TestReport:
    packed = {r: data for r, each in sorted(by_rank.items()) if (data := reports.unpack(each))}
    data = max(packed.values(), key=lambda data: _SEVERITY.index(data["outcome"]))
    if data["outcome"] == "failed" and isinstance(data["longrepr"], dict):
        ranks = name_ranks(rank for rank, each in packed.items() if each["outcome"] == "failed")
        reports.name_ranks_in(data["longrepr"], ranks, f"error: {ranks} failed")
    return reports.restore(item.config, {**data, "nodeid": item.nodeid})


def _record_warning(item: pytest.Item, warned: Warned) -> None:
    module, name = warned.category
    category = reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )
    message: Warning = UserWarning(f"{name}: {warned.message}")
    if isinstance(category, type) and issubclass(category, Warning):
        with suppress(Exception):  # it may take other arguments than a text
            message = category(warned.message)
    record = warnings.WarningMessage(message, type(message), warned.file, warned.line)
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": record,
            "nodeid": item.nodeid,
            "when": "runtest",
            "location": None,
        }
    )
