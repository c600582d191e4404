"""Schedules, the grid by rank count, and commands that fail the same way when pasted."""

import pytest
from expecttest import assert_expected_inline

from suites.harness.sessions import lay_out, paste, run_pytest

CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--flavour")
    parser.addoption("--offset")
    parser.addoption("--loud", action="store_true")
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = lay_out(tmp_path_factory.mktemp("races"), "races")
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "profile.args").write_text("--rank-schedules=20\n--loud\n")
    options = ["-n", "2", "--flavour", "sweet and sour", "-k", "test", "--rank-timeout=60", "-q"]
    return run_pytest(folder, "@profile.args", "--rank-reuse", *options, "--offset", "-1")


def test_twenty_schedules_find_the_races_and_no_others(session):
    outcomes = {n: o for n, o in session.outcomes.items() if not n.startswith("test_mean")}
    assert outcomes == {
        "test_missing_barrier[threads-2ranks]": "failed",
        "test_with_the_barrier[threads-2ranks]": "passed",
        "test_read_before_wait[threads-2ranks]": "failed",
    }


def test_the_command_replays_the_failing_schedule_first(session):
    name = "test_missing_barrier[threads-2ranks]"
    again = paste(session.folder, session[name].properties["rank_reproduce"])
    assert again[name].verdict == ("error", "1")
    assert "This was schedule 1 of 20." in again[name].text


def test_the_grid_and_its_command_which_keeps_the_projects_own_options(session):
    shown = session.output.partition("failures by rank count")[2].partition("\n")[2]
    assert_expected_inline(
        shown.partition("\n===")[0],
        """\
ranks                     1  2  3  4  5
test_mean[threads]        .  .  F  .  F    smallest failing: 3

reproduce: pytest 'test_races.py::test_mean[threads-3ranks]' --ranks=3 --rank-backend=threads --rank-seed=0 --rank-timeout=60 --rank-schedules=20 --rank-reuse --loud '--flavour=sweet and sour' --offset=-1""",
    )
