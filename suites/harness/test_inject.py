"""`rankwise.inject` on real ranks. Its rules are in `test_sweep.py`, and its points in `rank/`."""

import os
import unittest

import pytest
import torch.distributed as dist

import rankwise
from suites.harness.sessions import BACKENDS, paste, run_sample


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    return run_sample(tmp_path_factory, "injecting", "--tb=short", "--rank-reuse")


@pytest.mark.parametrize(
    ("name", "points"),
    [
        *((f"test_careful_save[{backend}-2ranks]", "2 points") for backend in BACKENDS),
        *((f"test_dies_of_an_error[{backend}-2ranks]", "2 points") for backend in BACKENDS),
        ("test_handlers_finish_down_a_chain[kill-gloo-3ranks]", "1 point"),
        ("test_handlers_finish_down_a_chain[error-gloo-3ranks]", "1 point"),
        ("test_own_group_and_ddp[gloo-2ranks]", "1 point"),
        ("TestCase::test_survives[gloo-2ranks]", "1 point"),
    ],
)
def test_the_summary_counts_the_points_that_a_test_survived(session, name, points):
    assert session[name].outcome == "passed", session[name].text
    assert f"{name} survived {points[0]} of {points}." in session.output


@pytest.mark.parametrize(
    ("name", "verdict", "fault", "text"),
    [
        ("test_swallows_an_error[gloo", ("error", "1"), "1:2", 'of 2, after open("1.txt")'),
        ("test_looks_then_deletes[gloo", ("error", "0"), "0:1", 'before remove("stale")'),
        ("test_looks_then_deletes[threads", ("error", "0"), "0:1", "rank 0 was delayed"),
        ("test_bad_handler[asserts-gloo", ("error", "0"), "1:1", "AssertionError"),
        ("test_bad_handler[crashes-gloo", ("crash", "0"), "1:1", "rank 1 was killed at point 1"),
        ("test_hangs_after_the_restart[gloo", ("deadlock", "1"), "1:1", "started again"),
        ("TestCase::test_restarts[gloo", ("error", "0,1"), "1:1", "1 != 0"),
    ],
)
def test_a_failure_names_its_fault(session, name, verdict, fault, text):
    result = session[f"{name}-2ranks]"]
    assert (result.outcome, result.verdict) == ("failed", verdict)
    assert result.properties["rank_fault"] == fault
    assert text in result.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_torn_save_is_found(session, backend):
    result = session[f"test_torn_save[{backend}-2ranks]"]
    story = 'rank 1 was killed at point 3 of 5, after open("step2/1.pt") at test_injecting.py:'
    assert story in result.text
    outputs = {text for title, text in result.sections.items() if "before the restart" in title}
    assert outputs == {"attempt 0\n"}


def test_the_printed_command_replays_that_point_alone(session):
    name = "test_torn_save[threads-2ranks]"
    command = session[name].properties["rank_reproduce"]
    again = paste(session.folder, command)
    assert again[name].properties["rank_reproduce"] == command
    assert "survived 0 of 3 points" in session.output
    assert "survived 0 of 1 point" in again.output


def test_a_block_never_injects_nothing_in_silence(session):
    for name in ("test_no_point", "test_no_with"):
        result = session[f"{name}[threads-1ranks]"]
        assert (result.outcome, "has no point" in result.text) == ("failed", True)
    assert "RuntimeWarning: rankwise.inject() injected nothing" in session.output


def test_a_sweep_shares_no_ranks_with_other_tests(session):
    runs = [line.split() for line in (session.folder / "processes.log").read_text().splitlines()]
    names, processes = zip(*runs, strict=True)
    assert names == ("plain", *["hidden"] * 3, "plain_again", *["evident"] * 2)
    # The block in a helper is found on the first test's ranks, in a run that does not count.
    assert processes[0] == processes[1]
    assert len(set(processes)) == len(runs) - 1


def leaves_a_lock(lock):
    assert not lock.exists()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        with rankwise.inject("kill"):
            lock.mkdir()
            lock.rmdir()


def test_run_sweeps(tmp_path):
    with pytest.raises(rankwise.RankFailure, match="killed at point 2 of 2, before rmdir"):
        rankwise.run(leaves_a_lock, tmp_path / "lock", ranks=1)


class Sweeping(rankwise.RankTestCase):
    __test__ = False
    ranks = 1

    def test_restarts(self):
        with rankwise.inject("error"):
            dist.barrier()
        self.assertEqual(self.rank_attempt, 0)


def test_plain_unittest_sweeps(capsys):
    result = unittest.TestResult()
    Sweeping("test_restarts").run(result)
    ((_, text),) = result.failures
    assert "1 != 0" in text and "rank 0 got an error at point 1 of 1" in text
    assert "test_restarts[gloo-1ranks] survived 0 of 1 point." in capsys.readouterr().err
