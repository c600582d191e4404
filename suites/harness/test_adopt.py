"""`--rank-adopt` runs subclasses of torch's test cases, unedited, with our verdicts."""

from pathlib import Path

import pytest

from suites.harness.sessions import lay_out, run_pytest, run_sample

PASSING = [
    "Passes::test_sum_value_1",
    "Passes::test_sum_value_5",
    "Passes::test_forked_from_the_template",
    "Passes::test_every_rank_has_torchs_seed",
    "Passes::test_second_group",
    "Passes::test_exit_zero",
    "Passes::test_warning",
    "Passes::test_timeout_on_purpose",
    "Passes::test_peer_leaves_on_purpose",
    "Passes::test_failure_caught_by_try",
    "Phases::test_order",
    "Tensors::test_gather",
    "Dynamo::test_it",
]
AS_BEFORE = [
    "Local::test_runs_in_the_pytest_process",
    "ForksItself::test_it",
    "ReadsProcesses::test_it",
    "Threads::test_it",
    "ExitsOnPurpose::test_it",
]
REASONS = {
    "Skips::test_too_few_gpus": "Need at least 8",
    "Skips::test_exit_code": "Skipped due to small world size.",
    "Skips::test_in_the_rank": "the rank's own reason",
    "Skips::test_decorated": "the decorator's reason",
    "Skips::test_missing_backend": "not compiled with the UCC backend",
    "OwnRunTest::test_skip": "the reason behind the exit code",
    "NeverSpawns::test_it": "setUp did not call _spawn_processes()",
    "NoDevices::test_it": "world_size is 0",
}
VERDICTS = {
    "Fails::test_assertion": ("error", "1", "only rank 0 gets past this"),
    "Fails::test_unmet_raises": ("error", "1", "DID NOT RAISE"),
    "Fails::test_segfault": ("crash", "1", "ctypes.string_at(0)"),
    "Fails::test_hard_exit": ("crash", "1", "exited with code 0"),
    "Fails::test_exit_code": ("error", "1", "SystemExit: 3"),
    "Fails::test_dtypes_differ": ("mismatch", "0,1", "int32[1]"),
    "Fails::test_early_return": ("deadlock", "1", "finished without joining"),
    "Fails::test_one_skips_and_one_fails": ("error", "1", "self.fail()"),
    "Fails::test_subtest": ("error", "1", "in subTest(number=2)"),
    "Fails::test_coroutine": ("error", "0,1", "its body would never run"),
    "Fails::test_endless": ("timeout", "0,1", "0.5 s"),
    "Fails::test_crash_is_no_expected_failure": ("crash", "1", "exited with code 1"),
    "OwnRunTest::test_error": ("error", "1", "rank 1 failed: KeyError"),
    "Tensors::test_error": ("error", "2", "assert 2 != 2"),
}
ERRORS_OUTSIDE_RANKS = {
    "Fails::test_unexpected_success": "Unexpected success",
    "BrokenSetUp::test_it": "no data set",
    "BrokenTearDown::test_it": "still mounted",
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """The sizes and the backend are meant for marked tests, and must change nothing here."""
    options = ["--ranks=5", "--rank-backend=threads", "--rank-reuse", "-Werror:from a rank"]
    temporary = str(tmp_path_factory.mktemp("stores"))  # torch's launcher leaves files behind
    return run_sample(tmp_path_factory, "adopted", "--rank-adopt", *options, TMPDIR=temporary)


def notices(session):
    return [line for line in session.output.splitlines() if line.startswith("rankwise: --")]


@pytest.mark.parametrize("name", PASSING + AS_BEFORE)
def test_what_passed_rightly_still_passes(session, name):
    assert session[name].outcome == "passed", session[name].text


@pytest.mark.parametrize("name", ["Passes::test_expected_failure", "Passes::test_xfail"])
def test_an_error_can_be_expected(session, name):
    assert session[name].outcome == "xfailed"


@pytest.mark.parametrize("name", REASONS)
def test_skips_keep_their_reasons(session, name):
    assert session[name].outcome == "skipped"
    assert REASONS[name] in session[name].text


@pytest.mark.parametrize("name", VERDICTS)
def test_faults_get_our_verdicts(session, name):
    kind, blamed, words = VERDICTS[name]
    assert (session[name].outcome, session[name].verdict) == ("failed", (kind, blamed))
    assert words in session[name].text


@pytest.mark.parametrize("name", ERRORS_OUTSIDE_RANKS)
def test_failures_in_the_pytest_process_are_reported(session, name):
    assert session[name].outcome == "failed"
    assert ERRORS_OUTSIDE_RANKS[name] in session[name].text


def test_only_run_is_called_in_the_ranks(session):
    assert (session.folder / "journal.txt").read_text().splitlines() == [
        *["setUpClass", "fixture", "setUp"],
        *["after run_test"] * 3,
        *["tearDown", "fixture ended"],
    ]


def test_the_store_file_is_removed(session):
    assert not Path((session.folder / "store.txt").read_text()).exists()


def test_output_is_labelled_with_its_rank(session):
    assert session["Passes::test_sum_value_1"].sections["Captured stdout rank 1"] == "summed on 1\n"


def test_a_failure_has_one_command_to_reproduce_it(session):
    result = session["Fails::test_assertion"]
    command = result.properties["rank_reproduce"]
    assert "test_adopted.py::Fails::test_assertion " in command
    assert "--rank-adopt" in command
    assert "To execute this test" not in result.text


def test_tests_of_one_size_make_no_grid(session):
    assert "failures by rank count" not in session.output


def test_what_is_left_to_torch_is_named(session):
    assert notices(session) == [
        "rankwise: --rank-adopt left tests that choose their own kind of process on torch's launcher, in ForksItself.",
        "rankwise: --rank-adopt left these on their own launcher: ReadsProcesses (self.processes is used); Threads (not derived from torch's MultiProcessTestCase).",
        "rankwise: --rank-adopt left tests that declare their exit codes on torch's launcher, in ExitsOnPurpose.",
    ]


def test_under_xdist(session, tmp_path_factory):
    chosen = "test_sum or unmet_raises or too_few_gpus or Threads or ReadsProcesses"
    spread = run_sample(tmp_path_factory, "adopted", "--rank-adopt", "-n2", "-k", chosen)
    assert len(spread.outcomes) == 6, spread.output
    assert spread.outcomes.items() <= session.outcomes.items()
    assert spread["Fails::test_unmet_raises"].verdict == ("error", "1")
    assert len(notices(spread)) == 1


UNFAMILIAR_TORCH = """
import multiprocessing
from torch.testing._internal.common_distributed import MultiProcessTestCase

start = MultiProcessTestCase._start_processes
MultiProcessTestCase._start_processes = lambda self, proc, daemon=False: start(
    self, multiprocessing.get_context("fork").Process
)
"""


def test_on_an_unfamiliar_torch_all_runs_as_before(tmp_path):
    (lay_out(tmp_path, "adopted") / "conftest.py").write_text(UNFAMILIAR_TORCH)
    chosen = "torchs_seed or unmet_raises or test_segfault or test_hard_exit"
    session = run_pytest(tmp_path, "--rank-adopt", "-k", chosen)
    # Three of the four pass wrongly, which is torch's launcher at work.
    assert list(session.outcomes.values()) == ["passed"] * 4, session.output
    (notice,) = notices(session)
    assert "Passes, Fails (the test classes of torch 2." in notice
