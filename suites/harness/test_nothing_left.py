"""However a session ends, no rank, rank's child or template lives on, and nothing piles up."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from suites.harness.sessions import PYTEST, environment, lay_out, read_results, run_pytest


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def stat(pid):
    """State and parent; a process that is gone counts as dead."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", 0
    return state, int(parent)


def living(folder, *kinds):
    pids = [int(file.name) for kind in kinds for file in (folder / kind).iterdir()]
    assert pids
    return [pid for pid in pids if stat(pid)[0] != "Z"]


@contextmanager
def waiting_session(folder, *arguments, **variables):
    """A session whose ranks are in the middle of a test, and the id of its template."""
    for kind in ("pids", "templates"):
        (folder / kind).mkdir()
    with subprocess.Popen(
        [*PYTEST, *arguments],
        cwd=lay_out(folder, "lingering"),
        env=environment(folder, **variables),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        # A shell leaves SIGINT ignored in what it runs in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as session:
        try:
            ready = folder / "ready"
            yield session, int(eventually(lambda: ready.exists() and ready.read_text()))
        finally:
            session.kill()
    assert eventually(lambda: not living(folder, "pids", "templates"))


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_a_signal_to_pytests_whole_group(tmp_path, ending):
    with waiting_session(tmp_path) as (session, _):
        # Those of the test that passed and of the one that failed are gone already.
        assert len(living(tmp_path, "pids")) == 6
        os.killpg(session.pid, ending)
        interrupted = ending == signal.SIGINT
        assert session.wait(120) == (pytest.ExitCode.INTERRUPTED if interrupted else -ending)


@pytest.mark.slow
def test_an_xdist_worker_is_killed(tmp_path):
    with waiting_session(tmp_path, "-n1", "-k", "waits or after") as (session, template):
        keeper = stat(template)[1]
        os.kill(stat(keeper)[1], signal.SIGKILL)
        assert session.wait(300) == pytest.ExitCode.TESTS_FAILED
    assert read_results(tmp_path)["test_after[gloo-2ranks]"].outcome == "passed"


def test_the_next_test_gets_a_new_template(tmp_path):
    with waiting_session(tmp_path, "-k", "waits or after") as (session, template):
        os.kill(template, signal.SIGKILL)
        assert session.wait(300) == pytest.ExitCode.TESTS_FAILED
    results = read_results(tmp_path)
    assert results["test_waits_to_be_ended[gloo-2ranks]"].verdict == ("crash", "0,1")
    assert results["test_after[gloo-2ranks]"].outcome == "passed"
    assert len(list((tmp_path / "templates").iterdir())) == 2


def test_ranks_that_die_while_starting_fail_the_test(tmp_path):
    (tmp_path / "test_start.py").write_text(
        "import os, pytest, torch.distributed as dist\n"
        "dist.init_process_group = lambda *args, **kwargs: os._exit(0)\n"
        "@pytest.mark.ranks(2, backend=['gloo'])\n"
        "def test_never_runs(): ...\n"
    )
    result = run_pytest(tmp_path)["test_never_runs[gloo-2ranks]"]
    assert (result.outcome, result.verdict[0]) == ("setup error", "crash")


@pytest.mark.slow
def test_descriptors_files_and_memory_stay_flat(tmp_path):
    """`tox -e soak` sets RANKWISE_SOAK, for a thousand tests and a million calls."""
    tests, calls = (1000, 1_000_000) if os.environ.get("RANKWISE_SOAK") else (40, 40_000)
    (tmp_path / "temp").mkdir()
    variables = {"TESTS": str(tests), "CALLS": str(calls), "TMPDIR": str(tmp_path / "temp")}
    session = run_pytest(lay_out(tmp_path, "volume"), "--tb=line", **variables)
    before, after = session["test_before"].properties, session["test_after"].properties
    assert session["test_many_calls[gloo-1ranks]"].outcome == "passed"
    assert after["files"] == before["files"]
    for process in ("pytest", "template"):
        assert after[process]["descriptors"] == before[process]["descriptors"]
        # The calls and the output must pass through without piling up.
        assert after[process]["peak kB"] - before[process]["peak kB"] < 8_000 + 12 * tests
    between = session["test_between"].properties
    # pytest itself keeps each test's reports and fixtures.
    assert between["bytes in pytest"] < 100_000 + 20_000 * tests
    assert between["bytes in template"] - before["bytes in template"] < 30_000 + 500 * tests
    (output,) = session["test_much_output[gloo-2ranks]"].sections.values()
    assert output.startswith("first line") and output.endswith("last line\n")
    assert "bytes left out" in output


def test_injected_kills_leave_nothing(tmp_path):
    """With RANKWISE_SOAK, a thousand of them."""
    kills = 1000 if os.environ.get("RANKWISE_SOAK") else 4
    (tmp_path / "temp").mkdir()
    variables = {"KILLS": str(kills), "TMPDIR": str(tmp_path / "temp")}
    session = run_pytest(lay_out(tmp_path, "killing"), **variables)
    assert f"survived {kills} of {kills} points" in session.output
    before, after = session["test_before"].properties, session["test_after"].properties
    # The last attempt's folder stays, as any test's does.
    assert after == {**before, "folders": before["folders"] + 1}
