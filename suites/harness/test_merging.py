"""How the ranks' reports become one, with no rank started."""

import pytest

from rankwise.launch.outcome import Finding, Outcome
from rankwise.launch.output import Captured
from rankwise.plugin import reports
from rankwise.plugin.pytest_process import merging, remarks
from rankwise.plugin.tasks import Warned
from rankwise.verdict.events import PhaseEnded
from rankwise.verdict.verdicts import Verdict


@pytest.fixture
def item(request):
    """An item that is not run, so that these tests can fill it with reports."""
    return pytest.Function.from_parent(request.node.parent, name="test_it", callobj=lambda: None)


def report_of(item, body=lambda: None, **fields):
    report = pytest.TestReport.from_item_and_call(item, pytest.CallInfo.from_call(body, "call"))
    for name, value in fields.items():
        setattr(report, name, value)
    return report


def end_of(item, body=lambda: None, **fields):
    report = report_of(item, body, **fields)
    payload = reports.pack(item.config, report, without=reports.OF_THE_ITEM)
    return PhaseEnded("call", report.outcome, reports.brief(report), report.longreprtext, payload)


def merge(item, ends, finding=None, when="call"):
    call = pytest.CallInfo.from_call(lambda: None, when)
    return merging.merged_report(item, dict(enumerate(ends)), call, finding, "reproduce: this")


def test_a_pass_takes_the_slowest_rank_and_what_plugins_added_on_any(item):
    first = end_of(item, duration=2.0, user_properties=[("loss", 1)], added_by_a_plugin="kept")
    second = end_of(item, duration=5.0, user_properties=[("loss", 1), ("rank", 1)])
    report = merge(item, [first, second])
    assert (report.outcome, report.duration, report.nodeid) == ("passed", 5.0, item.nodeid)
    assert report.user_properties == [("loss", 1), ("rank", 1)]
    assert report.added_by_a_plugin == "kept"


def test_a_phase_is_not_failed_by_the_effects_of_an_earlier_one(item):
    assert merge(item, [end_of(item), end_of(item, lambda: 1 / 0)], when="teardown").passed


def test_an_error_shows_the_blamed_ranks_own_traceback_between_cause_and_command(item):
    lead = end_of(item, lambda: 1 / 0)
    verdict = Verdict("error", (1,), "call", "rank 1 failed", "rank 0 was waiting", lead)
    report = merge(item, [end_of(item), lead], Finding.of(verdict))
    parts = ["error: rank 1 failed", "ZeroDivisionError", "rank 0 was waiting", "reproduce: this"]
    places = [report.longreprtext.index(part) for part in parts]
    assert report.failed and places == sorted(places)
    assert report.longrepr.reprcrash.message.startswith("rank 1: ZeroDivisionError")


def test_a_verdict_fails_a_phase_that_no_rank_reported(item):
    verdict = Verdict("crash", (0,), "call", "rank 0 was killed", "its stack")
    report = merge(item, [], Finding.of(verdict))
    assert report.failed
    assert report.longreprtext == "crash: rank 0 was killed\n\nits stack\n\nreproduce: this"


def test_one_ranks_skip_is_the_tests(item):
    skip = end_of(item, lambda: pytest.skip("no data"))
    report = merge(item, [end_of(item), skip], Finding("call", None, skip))
    assert report.skipped and report.longrepr[2] == "Skipped: no data"


def test_only_the_first_verdict_of_a_run_becomes_properties(item):
    for kind in ("mismatch", "error"):
        merging.note_failure(item, Finding.of(Verdict(kind, (0, 2), "call", "", "")), "command")
    assert dict(item.user_properties) == {
        "rank_failure": "mismatch",
        "rank_blamed": "0,2",
        "rank_reproduce": "command",
    }
    merging.forget_failure(item)
    assert item.user_properties == []


def test_a_subtest_fails_if_it_does_on_any_rank(item):
    bodies = [lambda: None, lambda: 1 / 0, lambda: 1 / 0]
    by_rank = {rank: reports.pack(item.config, report_of(item, b)) for rank, b in enumerate(bodies)}
    report = merging.merged_subtest(item, by_rank)
    assert report.failed and report.longreprtext.startswith("error: ranks 1-2 failed")


def test_equal_output_and_logs_share_a_section(item):
    output = Captured()
    for rank, text in enumerate([b"same", b"other", b"same"]):
        output.write(rank, "stdout", text)
    logged = {"call": end_of(item, sections=[("Captured log call", "WARNING low")])}
    merging.add_sections(item, Outcome((logged, logged, {})), output, "call")
    assert report_of(item).sections == [
        ("Captured stdout ranks 0,2", "same"),
        ("Captured stdout rank 1", "other"),
        ("Captured log call ranks 0-1", "WARNING low"),
    ]


def test_a_warning_of_several_ranks_is_recorded_once_as_its_own_class(item, monkeypatch):
    recorded = []
    monkeypatch.setattr(
        type(item.ihook.pytest_warning_recorded),
        "call_historic",
        lambda hook, kwargs: recorded.append(repr(kwargs["warning_message"].message)),
    )
    known = Warned("old", ("builtins", "FutureWarning"), "a.py", 1)
    unknown = Warned("odd", ("only_in_ranks", "Odd"), "a.py", 2)
    remarks.pass_on(item, [(0, known), (1, known), (1, unknown)])
    assert recorded == ["FutureWarning('old')", "UserWarning('Odd: odd')"]
