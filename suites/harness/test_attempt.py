"""An attempt and its supervisor, with no process started and no second waited."""

import dataclasses
import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from rankwise.backends import GLOO, THREADS
from rankwise.launch.outcome import Finding, Outcome
from rankwise.launch.series import Schedules, Variation
from rankwise.launch.trace import Trace
from rankwise.plugin.pytest_process.trace_files import trace_name
from rankwise.rank.messages import Began, Printed, Probe, Release, Remark, Span
from rankwise.rank.snapshots import Snapshot
from rankwise.verdict.events import Exited, Finished, PhaseEnded
from rankwise.verdict.verdicts import Verdict
from suites.harness.scripted import (
    PASSES,
    SET_UP,
    Deaf,
    ScriptedCrew,
    WaitFor,
    calls,
    fails,
)

BLOCKED = [*SET_UP, calls(), WaitFor(0)]
BAD_TEARDOWN = [PhaseEnded("teardown", "failed", "OSError"), Finished(reusable=True)]


def blame(finding):
    return finding.phase, finding.verdict.kind, finding.verdict.blamed


def test_ranks_that_pass_are_ended_at_once_and_never_probed():
    crew = ScriptedCrew([PASSES, PASSES])
    outcome = crew.attempt().finish()
    assert outcome.passed and outcome.reusable
    assert (crew.ended, crew.commands) == (True, [])
    assert crew.clock.now < 0.001
    with pytest.raises(dataclasses.FrozenInstanceError):
        outcome.of_test = None


def test_the_setup_is_over_when_the_slowest_rank_is_set_up():
    crew = ScriptedCrew([[*SET_UP, 100], [Began(), 5, PhaseEnded("setup", "passed"), 100]])
    outcome = crew.attempt().await_setup()
    assert sorted(outcome.ends_of("setup")) == [0, 1]
    assert 5 <= crew.clock.now < 6


@pytest.mark.parametrize(
    ("start", "ends_at", "text"), [([50, *SET_UP], 60, "after 10 s"), ([], 120, "after 120 s")]
)
def test_the_timeout_starts_when_the_group_exists(start, ends_at, text):
    crew = ScriptedCrew([[*start, 1000]])
    verdict = crew.attempt(timeout=10).finish().verdict
    assert verdict.headline == f"timeout: rank 0 still running {text}"
    assert ends_at <= crew.clock.now < ends_at + 1


def test_a_rank_that_answers_no_probe_has_its_stack_forced():
    crew = ScriptedCrew([BLOCKED, [*SET_UP, Deaf()]])
    verdict = crew.attempt(timeout=10).finish().verdict
    assert (verdict.kind, verdict.blamed) == ("timeout", (1,))
    assert "train.py:7 in spin" in verdict.body


def test_somebody_elses_limit_gives_a_timeout_with_the_time_so_far():
    crew = ScriptedCrew([[*SET_UP, 1000]])
    attempt = crew.attempt()
    attempt.await_setup()
    crew.clock.sleep(4)
    assert attempt.time_out().verdict.headline == "timeout: rank 0 still running after 4 s"


def test_a_deadlock_takes_two_probes_and_no_patience():
    waits = [[*SET_UP, calls("recv", peer=peer), WaitFor(0)] for peer in (1, 0)]
    crew = ScriptedCrew(waits)
    assert blame(crew.attempt().await_ruling().of_test) == ("call", "deadlock", (0, 1))
    assert crew.commands == [Probe(), Probe()]


@pytest.mark.parametrize(
    ("trouble", "backend", "patience"),
    [
        (fails(), GLOO, 3.0),
        ([Exited("was killed", ())], GLOO, 0.5),
        ([Exited("was killed", ())], THREADS, 3.1),
    ],
)
def test_a_rank_that_runs_on_is_waited_for_only_so_long(trouble, backend, patience):
    crew = ScriptedCrew([[*SET_UP, *trouble], [*SET_UP, 1000]], backend=backend)
    assert crew.attempt().await_ruling().verdict.blamed == (0,)
    assert patience < crew.clock.now < patience + 0.2


def test_a_second_failure_within_that_time_is_blamed_too():
    crew = ScriptedCrew([[*SET_UP, *fails()], [*SET_UP, 2, *fails()]])
    assert crew.attempt().await_ruling().verdict.blamed == (0, 1)
    assert crew.clock.now < 2.3


def test_a_failed_rank_holds_until_the_attempt_is_finished():
    crew = ScriptedCrew([[*SET_UP, *fails(then=BAD_TEARDOWN)], BLOCKED])
    attempt = crew.attempt()
    ruled = attempt.await_ruling()
    assert blame(ruled.of_test) == ("call", "error", (0,))
    assert Release() not in crew.commands
    assert attempt.rank_to_debug(ruled.verdict.blamed) == 0
    finished = attempt.finish()
    assert blame(finished.of_teardown) == ("teardown", "error", (0,))
    assert (finished.of_test, ruled.of_teardown) == (ruled.of_test, None)
    assert crew.ended and attempt.rank_to_debug((0,)) is None
    assert attempt.finish() == finished


def test_the_debugger_opens_in_a_waiting_rank_if_the_blamed_one_has_gone():
    attempt = ScriptedCrew([[*SET_UP, Exited("was killed", ())], BLOCKED]).attempt()
    assert attempt.rank_to_debug(attempt.await_ruling().verdict.blamed) == 1


@pytest.mark.parametrize(
    ("other", "seconds", "kind"), [(BLOCKED, 10, None), ([*SET_UP, *fails()], 60, "timeout")]
)
def test_an_endless_teardown_is_a_fault_only_if_every_rank_reached_it(other, seconds, kind):
    crew = ScriptedCrew([[*SET_UP, *fails(then=[1000])], other])
    fault = crew.attempt(timeout=60).finish().of_teardown
    assert (fault and fault.verdict.kind) == kind
    assert seconds < crew.clock.now < seconds + 1


def test_a_skip_excuses_the_rank_that_waits_for_it():
    crew = ScriptedCrew([[Began(), *fails("setup", "skipped", "no data")], BLOCKED])
    outcome = crew.attempt().finish()
    assert (outcome.of_test.phase, outcome.of_test.end.summary) == ("setup", "no data")
    assert outcome.verdict is None and not outcome.reusable


@pytest.mark.parametrize(
    "script",
    [
        [*PASSES[:-1], Finished(reusable=False)],
        [*SET_UP, calls(), *PASSES[2:]],
        [*SET_UP, *fails(outcome="skipped")],
    ],
    ids=["left work", "left a call", "skipped"],
)
def test_ranks_that_leave_something_behind_are_not_reusable(script):
    outcome = ScriptedCrew([script, PASSES]).attempt(check=False).finish()
    assert outcome.all_finished and not outcome.reusable


def test_a_crew_is_handed_over_only_if_all_its_ranks_have_finished():
    fault = Verdict("error", (1,), "teardown", "a wider fixture failed", "")
    kept = ScriptedCrew([PASSES, PASSES])
    assert kept.attempt().finish(lambda outcome: fault).of_teardown.verdict is fault
    stuck = ScriptedCrew([[*SET_UP, *fails()], BLOCKED])
    assert stuck.attempt().finish(lambda outcome: fault).of_teardown is None
    assert (kept.ended, stuck.ended) == (False, True)


def test_output_and_remarks_are_handed_out_once():
    attempt = ScriptedCrew([[Printed("stdout", b"hi\n"), Remark("note"), *PASSES]] * 2).attempt()
    attempt.finish()
    assert attempt.output.take() == [("stdout", "ranks 0-1", "hi\n")]
    assert attempt.take_remarks() == [(0, "note"), (1, "note")]
    assert (attempt.output.take(), attempt.take_remarks()) == ([], [])


def test_ranks_that_give_a_snapshot_different_texts_fail():
    scripts = [[Remark(Snapshot("test_a.py", 3, "", text)), *PASSES] for text in "aba"]
    assert blame(ScriptedCrew(scripts).attempt().finish().of_test) == ("call", "error", (1,))


def test_schedules_stop_at_their_count_or_at_the_first_that_does_not_pass():
    passed, skipped = Outcome(()), Outcome((), of_teardown=Finding("teardown", None))
    series = Schedules(seed=7, count=2)
    assert series.first() == Variation(7, "This was schedule 1 of 2.")
    assert series.after(skipped) is None
    assert series.after(passed) == Variation(8, "This was schedule 2 of 2.")
    assert series.after(passed) is None


def test_a_trace_is_whole_even_if_the_attempt_is_abandoned(tmp_path):
    trace = Trace(tmp_path / "trace.json", 1, on_error=pytest.fail)
    script = [Span(0, 1, "barrier"), Span(1, 1, "wait"), *SET_UP, 1000]
    attempt = ScriptedCrew([script]).attempt(trace=trace)
    attempt.await_setup()
    attempt.abandon()
    last = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]
    assert (last["name"], last["args"]["unfinished"]) == ("barrier", True)


@pytest.mark.parametrize("spans", [0, 1000])
@pytest.mark.parametrize("path", ["/dev/full", "/dev/null/trace.json"])
def test_a_trace_that_cannot_be_written_leaves_the_test_alone(path, spans):
    errors = []
    script = [*[Span(0, 1, "barrier")] * spans, *PASSES]
    attempt = ScriptedCrew([script]).attempt(trace=Trace(Path(path), 1, errors.append))
    assert attempt.finish().passed
    assert len(errors) == 1


def test_ids_that_differ_only_in_punctuation_get_different_traces():
    ids = [f"a.py::test[x{mark}y]" for mark in (".", "/", "::", "_", " ", "-", "\\")]
    ids += ["b/a.py::test", "b.a.py::test", "a.py::test[" + "é" * 200 + "]"]
    names = set(map(trace_name, ids))
    assert len(names) == len(ids)
    assert all(len(name.encode()) < 255 and "/" not in name for name in names)
    assert trace_name("b/a.py::Test::test[gloo-2ranks]") == "b.a.py.Test.test[gloo-2ranks].json"


@pytest.mark.parametrize("check", [True, False])
def test_ranks_are_told_whether_their_calls_are_checked(check):
    crew = ScriptedCrew([PASSES])
    crew.begin = Mock()
    crew.attempt(check=check)
    assert crew.begin.call_args.args[0].checked is check
