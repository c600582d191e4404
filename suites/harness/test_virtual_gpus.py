"""`--rank-virtual-gpus`. The `virtual` profile runs the rest of `suites/gpus`."""

import pytest

from suites.harness.sessions import ROOT, lay_out, run_pytest


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = lay_out(tmp_path_factory.mktemp("virtual"), "on_virtual_gpus")
    (folder / "conftest.py").write_text("import torch\nassert torch.cuda.device_count() == 2\n")
    (folder / "pytest.ini").write_text("[pytest]\nrank_virtual_gpus = 2\n")
    return run_pytest(folder, "--rank-reuse")


@pytest.mark.parametrize(
    ("test", "verdict"),
    [
        ("test_race[nullcontext-nccl-2ranks]", ("race", "1")),
        ("test_race[nullcontext-threads-2ranks]", ("race", "1")),
        ("test_race_under_xfail[nccl-1ranks]", ("race", "0")),
        ("test_a_call_is_left_on_the_device[nccl-2ranks]", ("deadlock", "1")),
    ],
)
def test_verdicts(session, test, verdict):
    assert (session[test].outcome, session[test].verdict) == ("failed", verdict), session[test].text


def test_a_call_that_fails_after_the_test_has_returned_fails_it(session):
    result = session["test_a_call_fails_after_the_test_has_returned[nccl-2ranks]"]
    assert (result.outcome, result.verdict[0]) == ("failed", "error")
    assert "Ranks disagree" in result.text


def test_all_else_passes(session):
    outcomes = list(session.outcomes.values())
    assert sorted(outcomes) == ["failed"] * 5 + ["passed"] * 10 + ["skipped"], session.output
    assert "needs 3 GPUs" in session["test_too_few[nccl-3ranks]"].text


def test_a_race_shows_both_lines_and_the_fix(session):
    text = session["test_race[nullcontext-nccl-2ranks]"].text
    for words in ("torch.zeros(4", "tensor.add_(1)", "order them: ", ".wait_stream("):
        assert words in text


def test_nobody_can_take_the_run_for_a_real_one(session):
    assert session.output.count("rankwise: virtual GPUs stand in") == 1
    assert session.output.count("rankwise: this run used virtual GPUs") == 1
    assert {each.properties["rank_gpus"] for each in session.results.values()} == {"virtual"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--rank-virtual-gpus=2", "--rank-require-devices"], "is for runs on real devices"),
        (["--rank-virtual-gpus=65"], "Use 1 to 64"),
        (["--rank-virtual-gpus=two"], "'two' is not a count of virtual GPUs"),
    ],
)
def test_refusals(tmp_path, options, words):
    refused = run_pytest(tmp_path, *options)
    assert (refused.status, words in refused.output) == (4, True), refused.output


def test_nccl_keeps_its_rules_for_arguments_on_a_worker(tmp_path):
    rules = str(ROOT / "suites" / "gpus" / "test_nccl_arguments.py")
    options = ["--rank-virtual-gpus=3", "--rank-backend=nccl-only", "--rank-reuse", "-n1"]
    ran = run_pytest(tmp_path, rules, *options, "-p", "no:cacheprovider")
    assert set(ran.outcomes.values()) == {"passed"}, ran.output
