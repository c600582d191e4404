"""Makes one report of a phase or a subtest, out of all the ranks'."""

from collections.abc import Iterable, Mapping
from typing import Any

import pytest

from rankwise.launch.outcome import Finding, Outcome
from rankwise.launch.output import Output, by_ranks
from rankwise.plugin import reports
from rankwise.plugin.reports import Packed
from rankwise.verdict.events import Phase, PhaseEnded
from rankwise.verdict.injected import Target
from rankwise.verdict.text import name_ranks

_PROPERTIES = ("rank_failure", "rank_blamed", "rank_reproduce")
_FAULT = "rank_fault"
_SEVERITY = ("passed", "skipped", "failed")
# A report's own fields. Any other was added by a plugin in the rank, and is carried over.
_FIELDS = reports.OF_THE_ITEM | {"sections", "user_properties"}


def forget_failure(item: pytest.Item) -> None:
    ours = (*_PROPERTIES, _FAULT)
    item.user_properties[:] = [each for each in item.user_properties if each[0] not in ours]


def note_failure(
    item: pytest.Item, finding: Finding, command: str, fault: Target | None = None
) -> None:
    """On the item, as JUnit takes its properties from the teardown's report."""
    expected = finding.end is not None and finding.end.outcome == "xfailed"
    if finding.verdict and not expected and "rank_failure" not in dict(item.user_properties):
        values = finding.verdict.kind, ",".join(map(str, finding.verdict.blamed)), command
        item.user_properties.extend(zip(_PROPERTIES, values, strict=True))
        if fault:
            item.user_properties.append((_FAULT, str(fault)))


def merged_report(
    item: pytest.Item,
    ends: Mapping[int, PhaseEnded],
    call: pytest.CallInfo[None],
    finding: Finding | None,
    closing: str,
) -> pytest.TestReport:
    """The report of the phase that `call` timed, from how each rank ended it."""
    by_rank = _reports_in(ends)
    _carry_over_properties(item, by_rank.values())
    if finding is None:
        # A rank that did not pass here only felt the effects of an earlier phase's failure.
        chosen = _gravest(data for rank, data in by_rank.items() if ends[rank].outcome == "passed")
    else:
        own = reports.unpack(finding.end.payload) if finding.end else None
        chosen = own or {"outcome": "failed"}
    data = _blank_report(item, call)
    data.update({key: value for key, value in chosen.items() if key not in _FIELDS})
    # The setup includes starting the ranks, and a hang lasts until its end.
    least = call.duration if finding or call.when == "setup" else 0.0
    duration = max([least, *(float(each["duration"]) for each in by_rank.values())])
    data.update(start=call.start, stop=call.stop, duration=duration)
    if finding and finding.verdict:
        data["longrepr"] = reports.describe_failure(item, finding.verdict, closing)
    return reports.restore(item.config, data)


def failure_of(item: pytest.Item, call: pytest.CallInfo[None], described: Packed) -> Any:
    """Turn what `reports.describe_failure` gives into a report's `longrepr`."""
    data = {**_blank_report(item, call), "outcome": "failed", "longrepr": described}
    return reports.restore(item.config, data).longrepr


def merged_subtest(item: pytest.Item, by_rank: Mapping[int, bytes]) -> pytest.TestReport:
    unpacked = {rank: reports.unpack(each) or {} for rank, each in sorted(by_rank.items())}
    data = _gravest(unpacked.values())
    if data["outcome"] == "failed" and isinstance(data["longrepr"], dict):
        ranks = name_ranks(rank for rank, each in unpacked.items() if each["outcome"] == "failed")
        reports.name_ranks_in(data["longrepr"], ranks, f"error: {ranks} failed")
    return reports.restore(item.config, {**data, "nodeid": item.nodeid})


def add_sections(item: pytest.Item, outcome: Outcome, output: Output, phase: Phase) -> None:
    """Attach what the ranks have printed and logged since the last report."""
    prefix = "teardown " if phase == "teardown" else ""
    blamed = outcome.verdict.blamed if outcome.verdict else ()
    for stream, ranks, text in output.take(blamed):
        item.add_report_section(f"{prefix}{ranks}", stream, text)
    covered: tuple[Phase, ...] = ("teardown",) if phase == "teardown" else ("setup", "call")
    for when in covered:
        logs = {}
        for rank, data in _reports_in(outcome.ends_of(when)).items():
            log = dict(data["sections"]).get(f"Captured log {when}")
            if log:
                logs[rank] = log
        for ranks, text in by_ranks(logs, blamed):
            item.add_report_section(f"{when} {ranks}", "log", text)


def _reports_in(ends: Mapping[int, PhaseEnded]) -> dict[int, Packed]:
    unpacked = {rank: reports.unpack(end.payload) for rank, end in ends.items()}
    return {rank: data for rank, data in unpacked.items() if data}


def _gravest(candidates: Iterable[Packed]) -> Packed:
    return max(candidates, key=lambda data: _SEVERITY.index(data["outcome"]), default={})


def _carry_over_properties(item: pytest.Item, of_ranks: Iterable[Packed]) -> None:
    for data in of_ranks:
        for name, value in data["user_properties"]:
            if (name, value) not in item.user_properties:
                item.user_properties.append((name, value))


def _blank_report(item: pytest.Item, call: pytest.CallInfo[None]) -> Packed:
    """That of a phase that passed in this process, which has the item's own fields."""
    passed: pytest.CallInfo[None] = pytest.CallInfo.from_call(lambda: None, call.when)
    report = pytest.TestReport.from_item_and_call(item, passed)
    data: Packed = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
    return data
