"""What `--rank-strict` fails, and the earlier call that a mismatch or a deadlock names."""

import json
import re

import pytest
from expecttest import assert_expected_inline

from rankwise.verdict.drift import Replicas
from rankwise.verdict.events import Digest, Entered, SourceLine, Stepped
from rankwise.verdict.ledger import Ledger
from rankwise.verdict.signature import Group, Signature
from suites.harness.sessions import BACKENDS, run_sample

PAIR = Group("0", range(2), default=True)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    options = ["--rank-strict", f"--rank-backend={','.join(BACKENDS)}", "--rank-trace=traces"]
    return run_sample(tmp_path_factory, "strictness", *options)


def report(session, name, size=2):
    """The one that all backends give, without what edits to the sample change."""
    texts = [session[f"test_{name}[{backend}-{size}ranks]"].text for backend in BACKENDS]
    assert all("--rank-strict" in text.partition("reproduce: ")[2] for text in texts)
    (text,) = {each.partition("\n\nreproduce: ")[0].partition("\n\n  then ")[0] for each in texts}
    return re.sub(r"norm [\d.]+ +", "norm X   ", re.sub(r"\.py:\d+", ".py:N", text))


def test_crossed_lines(session):
    assert_expected_inline(
        report(session, "crossed_lines", 3),
        """\
mismatch: ranks make collective #1 of the default group from different lines

  rank 0      all_reduce SUM float32[]   test_strictness.py:N   log(1.0)  # cats
  ranks 1-2   all_reduce SUM float32[]   test_strictness.py:N   log(3.0)  # dogs

  The calls fit, so they mix values that do not belong together.
  If that is meant, use `with rankwise.unchecked():`, or mark the test check=True.""",
    )
    assert session["test_crossed_lines[gloo-3ranks]"].verdict == ("mismatch", "0")


def test_crossed_modules(session):
    assert_expected_inline(
        report(session, "crossed_modules"),
        """\
mismatch: ranks make collective #1 of the default group from different modules

  rank 0   all_gather_into_tensor float32[10] in left    test_strictness.py:N   return self[expert](rows)
  rank 1   all_gather_into_tensor float32[10] in right   test_strictness.py:N   return self[expert](rows)

  The calls fit, so they mix values that do not belong together.
  If that is meant, use `with rankwise.unchecked():`, or mark the test check=True.""",
    )


def test_drift(session):
    assert_expected_inline(
        report(session, "forward_goes_round_ddp"),
        """\
mismatch: the replicas of weight differ after optimiser step #2, on ranks 0-1

  rank 0   norm X   test_strictness.py:N   optimizer.step()
  rank 1   norm X   test_strictness.py:N   optimizer.step()
  so do those of 1 more

  Their gradients were not averaged, as when the forward goes round DDP or stays in no_sync,
  or the ranks changed or stepped them differently.
  If that is meant, use `with rankwise.unchecked():`, or mark the test check=True.""",
    )
    assert "parameter #0 (float32[4]) differ" in report(session, "a_replicated_dtensor_drifts", 3)
    assert session["test_a_replicated_dtensor_drifts[gloo-3ranks]"].verdict == ("mismatch", "1")


def test_the_option_is_the_default_of_check(session):
    assert session["test_the_marker_outranks_the_option[gloo-2ranks]"].outcome == "passed"
    (case, *_) = (result for name, result in session.results.items() if "follows_the" in name)
    assert case.verdict == ("mismatch", "0,1")


def test_a_deadlock_names_where_the_ranks_parted(session):
    assert_expected_inline(
        report(session, "a_skipped_call_is_found_late"),
        """\
deadlock: rank 1 finished without joining collective #10 of the default group

  rank 0   all_reduce SUM float32[1]   test_strictness.py:N   dist.all_reduce(loss)
  rank 1   finished

  their lines first differed at collective #3 of the default group:
  rank 0   all_reduce SUM float32[1]   test_strictness.py:N   dist.all_reduce(norm)
  rank 1   all_reduce SUM float32[1]   test_strictness.py:N   dist.all_reduce(loss)""",
    )


def test_our_own_calls_get_verdicts(session):
    for backend in BACKENDS:
        raised = session[f"test_a_rank_raises_inside_compare[{backend}-2ranks]"]
        assert raised.verdict == ("error", "1")
        assert "shapes cannot be multiplied" in raised.text.splitlines()[0]
    assert_expected_inline(
        report(session, "a_rank_leaves_out_assert_replicated"),
        """\
deadlock: rank 1 finished without joining collective #1 of the default group

  rank 0   rankwise.assert_replicated   test_strictness.py:N   rankwise.assert_replicated(1)
  rank 1   finished""",
    )


def test_traces_name_modules_and_none_of_our_calls(session):
    def slices(test):
        for file in (session.folder / "traces").rglob(f"*{test}*"):
            yield from (e for e in json.loads(file.read_text())["traceEvents"] if e["ph"] == "X")

    assert {each["args"].get("module") for each in slices("crossed_modules")} >= {"left", "right"}
    assert {each["name"] for each in slices("raises_inside_compare")} <= {"wait"}
    assert not any(each["args"].get("unfinished") for each in slices("raises_inside_compare"))


def stepped(checksum):
    return Stepped(PAIR, 1, SourceLine("a.py", 1, "", ""), (Digest("w", "w", checksum, 0.0),))


def test_a_rank_may_be_far_ahead_and_only_so_many_steps_are_kept():
    replicas = Replicas()
    for rank in (0, 1):
        for step in range(1000):
            replicas.note(rank, "call", 0, stepped(step + (rank == 1 and step >= 100)))
            assert len(replicas._open[PAIR]) <= 256
    assert [step.digests[0].checksum for step in replicas.drifted.steps.values()] == [100, 101]
    assert not replicas._open[PAIR]


def test_the_parting_is_the_first_call_that_has_no_root():
    ledger = Ledger(2)
    calls = [("broadcast", 1), ("all_reduce", 0), ("all_reduce", 1), ("all_reduce", 1)]
    positions = []
    for op, apart in calls:
        for rank in (0, 1):
            site = SourceLine("a.py", 1 + rank * apart, "", "")
            ledger.enter(rank, "call", Entered(PAIR, Signature(op), site))
        positions.append(ledger.partings.first().position)
    assert positions == [1, 1, 3, 3]
