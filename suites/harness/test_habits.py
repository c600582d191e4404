"""All that people know of pytest still works, on processes and on threads."""

import json
import re
from xml.etree import ElementTree

import pytest

from suites.harness.sessions import BACKENDS, lay_out, run_pytest, run_sample

ENDINGS = {
    "passed_then_teardown_error": "passed, teardown error",
    "failed_then_teardown_error": "failed, teardown error",
    "setup_error": "setup error",
    **{word: word for word in ("passed", "failed", "skipped", "xfailed", "xpassed")},
}
OPTIONS = ["--rank-backend=gloo,threads", "-Werror::ResourceWarning", "--junitxml=junit.xml"]
LEAKED = {"MASTER_ADDR": "left.over.invalid", "MASTER_PORT": "1", "RANK": "7", "WORLD_SIZE": "9"}

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def promised(name):
    function = name.rpartition("::")[2].removeprefix("test_")
    return next(outcome for start, outcome in ENDINGS.items() if function.startswith(start))


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    options = [*OPTIONS, "-ojunit_logging=all", "--durations=3"]
    return run_sample(tmp_path_factory, "habits", *options, **LEAKED)


def test_each_test_ends_as_its_name_says(habits):
    assert len(habits.results) > 70, habits.output
    assert habits.outcomes == {name: promised(name) for name in habits.results}, habits.output


def test_xdist_and_reused_ranks_change_no_outcome(habits, tmp_path_factory):
    spread = run_sample(tmp_path_factory, "habits", *OPTIONS, "-n2", "--rank-reuse")
    assert spread.outcomes == habits.outcomes, spread.output


@pytest.mark.slow
def test_clean_interpreters_change_no_outcome(habits, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "from rankwise.launch import forking\nforking.why_not_forked = lambda: 'this test says so'\n"
        "import threading, time\n"
        "threading.Thread(target=lambda: time.sleep(600), daemon=True).start()\n"
    )
    some = "once or fixtures_of_every_scope or with_output or (TestCase and set_up)"
    options = [
        *OPTIONS,
        "--rank-reuse",
        "-k",
        f"({some}) and threads or ((with_output or a_deadlock) and gloo)",
    ]
    clean = run_pytest(lay_out(tmp_path, "habits"), *options)
    assert len(clean.results) == 8, clean.output
    assert clean.outcomes == {name: habits.outcomes[name] for name in clean.results}, clean.output
    assert clean.output.count("as this test says so") == 1
    failed = "test_failed_with_output[gloo-2ranks]"
    assert clean[failed].sections == habits[failed].sections
    assert clean["test_failed_by_a_deadlock[gloo-2ranks]"].verdict == ("deadlock", "0,1")


def test_once_and_ordinary_fixtures_run_once_in_the_pytest_process(habits):
    assert (habits.folder / "journal.txt").read_text().splitlines() == [
        "ordinary up",
        "port in pytest: True",
        "server up",
        "server down",
        "ordinary down",
    ]


def test_seeds_are_the_same_on_every_backend(habits):
    gloo, threads = (habits[f"test_passed_seeds[{b}-2ranks]"].properties["draws"] for b in BACKENDS)
    assert gloo == threads


@on_each_backend
def test_output_is_labelled_by_rank_and_folded(habits, backend):
    sections = dict(habits[f"test_failed_with_output[{backend}-2ranks]"].sections)
    assert re.fullmatch(r"WARNING .* logged", sections.pop("Captured log call ranks 0-1"))
    assert sections == {
        "Captured stdout ranks 0-1": "from every rank\nfrom a child\n",
        "Captured stderr rank 0": "\x00\x1b[31m only from 0\n",
        "Captured stderr rank 1": "\x00\x1b[31m only from 1\n",
    }


def test_a_lone_thread_rank_prints_nothing_of_its_own(habits):
    assert not habits["test_passed_once[threads-1ranks]"].sections


def test_control_characters_leave_junit_valid(habits):
    assert "only from 1" in "".join(
        ElementTree.parse(habits.folder / "junit.xml").getroot().itertext()
    )


def test_a_warning_from_every_rank_is_shown_once_for_each_test(habits):
    entries = habits.output.partition("warnings summary")[2].partition("\n")[2].split("\n\n")
    (entry,) = (each for each in entries if "FutureWarning: seen by every rank" in each)
    assert entry.count("::test_passed_warning_in_the_summary[") == len(BACKENDS)


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="this pytest has no subtests")
@on_each_backend
def test_a_failed_subtest_is_reported_once_with_its_rank(habits, backend):
    result = habits[f"test_failed_subtest[{backend}-2ranks]"]
    subtests = [report for report in result.reports if report["when"] == "subtest"]
    assert [report["outcome"] for report in subtests] == ["passed", "failed", "passed"]
    assert subtests[1]["text"].startswith("error: rank 1 failed")
    assert result.verdict == ("error", "1")


@on_each_backend
def test_a_collective_in_tear_down_does_not_bury_the_failure(habits, backend):
    assert habits[f"TestCase::test_failed_on_one_rank[{backend}-2ranks]"].verdict == ("error", "1")


@on_each_backend
def test_a_rerun_forgets_the_first_attempts_verdict(habits, backend):
    result = habits[f"test_passed_on_the_rerun[{backend}-2ranks]"]
    assert "rerun" in [report["outcome"] for report in result.reports]
    assert result.verdict == (None, None)


@on_each_backend
def test_pytest_timeout_gets_a_verdict_with_stacks(habits, backend):
    assert habits[f"test_failed_by_pytest_timeout[{backend}-2ranks]"].verdict == ("timeout", "1")


def test_durations_are_the_ranks(habits):
    assert re.search(
        r"\d\.\d\ds call +test_habits.py::test_failed_by_pytest_timeout", habits.output
    )


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("test_setup_error_no_marker", "Mark the test with @pytest.mark.ranks(2)"),
        ("test_setup_error_marker_on_a_parameter[1]", "Put it on the function"),
        ("test_setup_error_once_cannot_be_pickled[gloo-2ranks]", "Return an address or a path"),
        ("TestCase::test_failed_coroutine[gloo-2ranks]", "its body never ran"),
    ],
)
def test_a_misuse_says_what_to_do(habits, name, advice):
    assert advice in habits[name].text


def test_last_failed_stops_at_the_first_and_prints_live(habits):
    options = [*OPTIONS[:2], "--lf", "-x", "-s", "-olog_cli=true", "--show-capture=no"]
    again = run_pytest(habits.folder, *options, "-k", "output or seeds")
    assert again.outcomes == {"test_failed_with_output[gloo-2ranks]": "failed"}
    for rank in (0, 1):
        assert f"[rank {rank}] from every rank\n" in again.output
        assert f"[rank {rank}] from a child\n" in again.output
        assert re.search(rf"\[rank {rank}] WARNING .* logged", again.output)


@on_each_backend
def test_coverage_counts_lines_that_only_a_rank_ran(tmp_path, backend):
    options = ["--cov=.", "--cov-report=json", f"--rank-backend={backend}", "-k", "coverage"]
    session = run_pytest(lay_out(tmp_path, "habits"), *options, cold=True)
    functions = json.loads((tmp_path / "coverage.json").read_text())["files"]["test_habits.py"]
    assert functions["functions"]["only_ranks_run_this"]["missing_lines"] == [], session.output
    assert functions["functions"]["test_passed_capsys"]["executed_lines"] == []
