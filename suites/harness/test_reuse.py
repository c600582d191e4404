"""`--rank-reuse` keeps ranks between passing tests, and only those."""

import json
from itertools import groupby

import pytest

from suites.harness.sessions import BACKENDS, run_sample

each_layout = pytest.mark.parametrize("layout", [f"{b}-{n}" for b in BACKENDS for n in (1, 2)])


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    options = ["--rank-reuse", "--rank-backend=gloo,threads", "--rank-trace=traces"]
    return run_sample(tmp_path_factory, "reusing", *options)


def results_at(session, layout):
    suffix = f"[{layout}ranks]"
    return {n.removesuffix(suffix): r for n, r in session.results.items() if n.endswith(suffix)}


@each_layout
def test_a_failure_a_skip_or_leaked_work_gets_the_next_test_fresh_ranks(session, layout):
    results = results_at(session, layout)
    runs = groupby(results, lambda name: results[name].properties["pid"])
    assert [list(names) for _, names in runs] == [
        ["TestFirst::test_a", "TestFirst::test_b", "test_fails"],
        ["test_after_a_failure"],
        ["test_after_a_skip"],
        ["test_after_unwaited_work"],
        ["test_after_a_leaked_thread", "test_last"],
    ]


@each_layout
def test_each_test_is_seeded_afresh(session, layout):
    assert len({result.properties["draw"] for result in results_at(session, layout).values()}) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_wider_fixtures_are_kept_and_all_torn_down(session, backend):
    journal = (session.folder / f"journal-{backend}-1").read_text().splitlines()
    assert journal[:4] == ["module up", "class up", "class down", "module down"]
    assert journal[4:] == ["module up", "module down"] * 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failure_says_so_and_counts_calls_from_its_own_start(session, backend):
    text = session[f"test_fails[{backend}-2ranks]"].text
    assert "collective #2 of the default group" in text
    assert "These ranks were reused, after 2 earlier tests" in text
    assert text.endswith("--rank-trace=traces --rank-reuse")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_trace_has_a_lane_for_each_rank(session, backend):
    file = session.folder / "traces" / f"test_reusing.py.test_fails[{backend}-2ranks].json"
    events = json.loads(file.read_text())["traceEvents"]
    for rank in (0, 1):
        lane = [event for event in events if event["tid"] == rank and event["ph"] == "X"]
        first, second, *_ = (event for event in lane if event["name"] != "wait")
        assert (first["name"], second["name"]) == ("barrier", f"all_reduce SUM float32[{1 + rank}]")
        assert first["ts"] + first["dur"] <= second["ts"]
        assert first["args"]["at"].startswith("test_reusing.py:")


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    return run_sample(tmp_path_factory, "spoiling", "--rank-reuse")


def test_an_unchecked_call_never_meets_the_next_tests(spoiled):
    assert spoiled["test_sum[gloo-2ranks]"].outcome == "passed"


def test_a_wider_teardown_that_fails_later_says_where_it_ran(spoiled):
    result = spoiled["test_at_another_size[gloo-1ranks]"]
    assert (result.outcome, result.verdict) == ("passed, teardown error", ("error", "1"))
    assert "on reused ranks (gloo-2ranks)" in result.text
    assert result.properties["rank_reproduce"] == "pytest --rank-reuse"
