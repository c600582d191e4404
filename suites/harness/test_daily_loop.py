"""Running a failure again, exceptions that come late, Hypothesis, and the size of a report."""

import json
import re

import pytest

# pytester unloads the modules that a run imports, and these must not be imported twice.
import rankwise.launch.testcase  # noqa: F401
from rankwise.launch.output import Captured
from suites.harness.sessions import BACKENDS, run_pytest, run_sample
from suites.harness.test_collection import MARKED, ids
from suites.harness.test_habits import promised

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="module")
def daily(tmp_path_factory):
    return run_sample(tmp_path_factory, "daily", "--rank-backend=gloo,threads", "-Werror")


def test_each_test_ends_as_its_name_says(daily):
    assert len(daily.results) == 23, daily.output
    assert daily.outcomes == {name: promised(name) for name in daily.results}, daily.output


@on_each_backend
def test_a_late_exception_is_shown_with_its_rank(daily, backend):
    late = daily[f"test_passed_then_teardown_error_in_a_late_thread[{backend}-2ranks]"]
    assert late.verdict == ("error", "1")
    assert "in a thread" in late.text
    cycle = daily[f"test_passed_then_teardown_error_in_a_cycle[{backend}-2ranks]"]
    assert "never closed" in cycle.text


def test_only_a_thread_that_is_still_at_work_is_mentioned(daily):
    assert set(re.findall(r"the thread '(.*)' was still running", daily.output)) == {"endless"}


def test_thread_ranks_capture_the_logs_that_process_ranks_do(daily):
    name = "test_passed_loggers_that_do_not_propagate[{}-3ranks]"
    gloo, threads = (daily[name.format(backend)].properties["logged"] for backend in BACKENDS)
    assert threads == gloo
    assert gloo[2] in (["early 2", "late 2"], [])  # an older pytest captures neither


@on_each_backend
def test_a_failing_example_is_shown_and_blames_its_rank(daily, backend):
    result = daily[f"test_failed_given_on_one_rank[{backend}-2ranks]"]
    assert result.verdict == ("error", "1")
    assert re.search(r"size=\d\d", result.text)


@pytest.mark.parametrize(
    "name",
    [
        "test_bare[threads-3ranks]",
        "test_only[threads-4ranks]",
        "test_named[a-nccl-1ranks]",
        "TestPorted::test_method[threads-5ranks]",
    ],
)
def test_an_id_is_enough_to_select_its_item(pytester, name):
    file = pytester.makepyfile(MARKED).name
    assert ids(pytester, f"{file}::{name}") == name
    assert ids(pytester, f"{file}::{name}", "--ranks=2", "--rank-backend=gloo") == name


@pytest.mark.parametrize(
    "name", ["test_only[gloo-2ranks]", "test_named[a-gloo-3ranks]", "test_bare[gloo-65ranks]"]
)
def test_an_id_cannot_make_an_item_that_the_marker_or_the_limit_rules_out(pytester, name):
    file = pytester.makepyfile(MARKED).name
    assert pytester.runpytest("--co", f"{file}::{name}").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--lf"], "test_it[a-threads-3ranks]"),
        (["--lf", "-oaddopts=--ranks=2"], "test_it[a-threads-3ranks]"),
        (["--ff"], "test_it[a-threads-3ranks] test_it[a-gloo-2ranks] test_it[b-gloo-2ranks]"),
        (["--lf", "--rank-backend=gloo"], "test_it[a-gloo-2ranks] test_it[b-gloo-2ranks]"),
        ([], "test_it[a-gloo-2ranks] test_it[b-gloo-2ranks]"),
    ],
)
def test_the_last_failure_is_selected_at_its_own_size(pytester, arguments, expected):
    marks = "@pytest.mark.ranks\n@pytest.mark.parametrize('x', 'ab')"
    file = pytester.makepyfile(f"import pytest\n{marks}\ndef test_it(x): ...").name
    cache = pytester.path / ".pytest_cache/v/cache/lastfailed"
    cache.parent.mkdir(parents=True)
    cache.write_text(json.dumps({f"{file}::test_it[a-threads-3ranks]": True}))
    assert ids(pytester, *arguments) == expected


def test_the_last_failure_fails_again_even_in_a_clean_interpreter(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.ranks(2)\ndef test_it(world_size): assert world_size != 3"
    )
    run_pytest(tmp_path, "--ranks=2-3", "--rank-backend=threads")
    (tmp_path / "conftest.py").write_text(
        "from rankwise.launch import forking\nforking.why_not_forked = lambda: 'this test says so'"
    )
    again = run_pytest(tmp_path, "--lf")
    assert again.outcomes == {"test_it[threads-3ranks]": "failed"}, again.output
    assert "assert 3 != 3" in again.output
    assert "as this test says so" in again.output


@pytest.mark.parametrize(("size", "lines"), [(2, 50_000), (8, 50_000), (256, 500), (1000, 100)])
def test_a_report_is_bounded_and_keeps_the_ends_of_the_blamed_rank(size, lines):
    output, blamed = Captured(), size - 1
    for rank in range(size):
        middle = "a line of output\n" * lines
        output.write(rank, "stdout", f"first {rank}\n{middle}last {rank}\n".encode())
    text = "".join(text for _, _, text in output.take([blamed]))
    assert len(text) < 300_000
    assert f"first {blamed}\n" in text
    assert f"last {blamed}\n" in text


def test_what_is_left_out_of_a_report_is_counted():
    output = Captured()
    for rank in range(4):
        output.write(rank, "stdout", b"%d" % rank * 1_000_000)
    for _, _, text in output.take():
        start, missing, end = re.fullmatch(r"(\d+)\n\[... (.*) bytes.*\n(\d+)", text).groups()
        assert len(start) + int(missing.replace(",", "")) + len(end) == 1_000_000
