"""Each fault gets its verdict and its culprit, the same on processes and on threads."""

import re
from xml.etree import ElementTree

import pytest
from expecttest import assert_expected_inline

from suites.harness.sessions import BACKENDS, paste, run_sample

VERDICTS = {
    "assert_while_the_other_waits": ("error", "1"),
    "return_before_a_collective": ("deadlock", "1"),
    "all_reduce_against_broadcast": ("mismatch", "0,1"),
    "shapes_differ": ("mismatch", "0,1"),
    "float_against_int": ("mismatch", "0,1"),
    "sum_against_max": ("mismatch", "0,1"),
    "both_receive_first": ("deadlock", "0,1"),
    "groups_in_opposite_order": ("deadlock", "0,1"),
    "exit_zero": ("crash", "1"),
    "segfault_at_the_end": ("crash", "1"),
    "one_skips_and_one_fails": ("error", "1"),
    "unmet_raises": ("error", "1"),
    "roots_differ": ("mismatch", "0,1"),
    "splits_differ": ("mismatch", "1"),
    "message_dtypes_differ": ("mismatch", "0,1"),
    "unmatched_async_call": ("deadlock", "1"),
    "group_made_by_one_member": ("deadlock", "1"),
    "ddp_backward_against_a_receive": ("deadlock", "0,1"),
    "functional_wait_against_a_receive": ("deadlock", "0,1"),
    "ddp_construction_against_a_receive": ("deadlock", "0,1"),
    "sys_exit": ("error", "1"),
    "pytest_exit": ("error", "1"),
    "killed_while_the_other_waits": ("crash", "1"),
    "hang_beside_a_traceback": ("error", "1"),
    "collective_in_finally": ("mismatch", "0,1"),
    "failure_before_a_teardown_barrier": ("error", "1"),
    "endless_loop": ("timeout", "1"),
    "never_lets_go_of_the_gil": ("timeout", "1"),
    "unchecked_deadlock": ("timeout", "0,1"),
    "own_connection_error": ("error", "0,1"),
    "gloos_words_in_an_error_of_its_own": ("error", "0,1"),
    "deadlock_beside_idle_pools": ("deadlock", "0,1"),
    "a_chained_future_against_a_receive": ("deadlock", "0,1"),
    "xfail_does_not_accept_a_crash": ("crash", "1"),
    "xfail_does_not_accept_a_deadlock": ("deadlock", "0,1"),
}


class Faults:
    def __init__(self, session, backend):
        self.session, self.backend = session, backend

    def __call__(self, name, size=2):
        return self.session[f"test_{name}[{self.backend}-{size}ranks]"]

    def report(self, name, size=2):
        """Without what differs by backend or by edits to the sample."""
        text = self(name, size).text.partition("\n\nreproduce: ")[0]
        return re.sub(r"\.py:\d+", ".py:N", text.partition("\n\n  then ")[0])


@pytest.fixture(scope="module", params=BACKENDS)
def fault(request, tmp_path_factory):
    options = [f"--rank-backend={request.param}", "--junitxml=junit.xml"]
    return Faults(run_sample(tmp_path_factory, "faults", *options), request.param)


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict_and_the_blame(fault, name):
    assert (fault(name).outcome, fault(name).verdict) == ("failed", VERDICTS[name]), fault(
        name
    ).text


def test_an_error_leads_with_its_cause_and_keeps_the_assertion_detail(fault):
    text = fault("assert_while_the_other_waits").text
    assert text.startswith(
        "error: rank 1 failed: AssertionError: assert [1, 'same'] == [0, 'same']"
    )
    assert "At index 0 diff: 1 != 0" in text
    assert re.search(r"rank 0 +waiting for rank 1 +barrier +test_faults.py:\d+", text)


def test_a_mismatch_blames_the_minority_and_marks_the_difference(fault):
    assert fault("one_of_four_disagrees", 4).verdict == ("mismatch", "2")
    assert_expected_inline(
        fault.report("one_of_four_disagrees", 4),
        """\
mismatch: ranks disagree on collective #2 of the default group

  ranks 0-1,3   all_reduce SUM float32[4]   test_faults.py:N   dist.all_reduce(loss)
  rank 2        all_reduce SUM float64[4]   test_faults.py:N   dist.all_reduce(loss)
                               ^^^^^^^
  last agreed: #1 broadcast float32[8,8] from 0""",
    )


def test_a_deadlock_blames_the_cycle_and_not_those_behind_it(fault):
    assert fault("two_in_a_cycle_and_two_behind", 4).verdict == ("deadlock", "0,1")
    assert_expected_inline(
        fault.report("two_in_a_cycle_and_two_behind", 4),
        """\
deadlock: ranks 0-1 wait for each other

  rank 0      waiting for rank 1      recv float32[4] from 1   test_faults.py:N   dist.recv(torch.ones(4), 1 - rank)
  rank 1      waiting for rank 0      recv float32[4] from 0   test_faults.py:N   dist.recv(torch.ones(4), 1 - rank)
  ranks 2-3   waiting for ranks 0-1   barrier                  test_faults.py:N   dist.barrier()""",
    )


def test_a_deadlock_names_the_rank_that_left(fault):
    assert_expected_inline(
        fault.report("return_before_a_collective"),
        """\
deadlock: rank 1 finished without joining collective #1 of the default group

  rank 0   all_reduce SUM float32[4]   test_faults.py:N   dist.all_reduce(torch.ones(4))
  rank 1   finished""",
    )


def test_a_call_from_inside_torch_cites_the_users_line(fault):
    assert "model(torch.ones(2)).sum().backward()" in fault("ddp_backward_against_a_receive").text


@pytest.mark.parametrize(
    ("name", "how", "line"),
    [
        ("exit_zero", "exited with code 0", "os._exit(0)"),
        ("segfault_at_the_end", "was killed by SIGSEGV", "ctypes.string_at(0)"),
        ("killed_while_the_other_waits", "was killed by SIGKILL", "dist.barrier()"),
    ],
)
def test_a_crash_says_how_and_where(fault, name, how, line):
    assert fault(name).text.startswith(f"crash: rank 1 {how}")
    assert line in fault(name).text


def test_a_timeout_shows_the_stacks(fault):
    text = fault("endless_loop").text
    assert "in endless" in text
    assert re.search(r"rank 0:\n +waiting", text)
    assert "sum(range(10**15))" in fault("never_lets_go_of_the_gil").text
    if fault.backend == "gloo":
        assert "time.sleep(600)" in fault("deadlock_beside_a_thread").text
        assert fault("polling_for_a_rank_that_has_finished").verdict == ("deadlock", "1")


def test_a_long_log_keeps_its_ends(fault):
    (log,) = fault("long_log").sections.values()
    assert len(log) < 140_000
    assert re.search(r"first x+\n\[... [\d,]+ bytes left out ...]\nx+ last", log)


@pytest.mark.parametrize("name", ["hang_beside_a_traceback", "collective_in_finally"])
def test_what_follows_an_exception_does_not_hide_it(fault, name):
    assert 'raise KeyError("the real cause")' in fault(name).text


def test_a_skip_outranks_the_others_waiting_for_it(fault):
    assert fault("skip_while_the_other_waits").outcome == "skipped"
    assert "not on this rank" in fault("skip_while_the_other_waits").text


@pytest.mark.parametrize("leave", ["skip", "xfail"])
def test_a_rank_that_leaves_excuses_no_deadlock_of_the_others(fault, leave):
    result = fault.session[f"test_a_cycle_beside[{leave}-{fault.backend}-3ranks]"]
    assert (result.outcome, result.verdict) == ("failed", ("deadlock", "1,2"))


@pytest.mark.parametrize("kind", ["mismatch", "deadlock", "error"])
def test_a_skip_and_a_fault_in_its_teardown_are_both_reported(fault, kind):
    result = fault.session[f"test_a_skip_then_a_teardown[{kind}-{fault.backend}-2ranks]"]
    assert (result.outcome, result.verdict[0]) == ("skipped, teardown error", kind)


def test_ranks_must_agree_on_a_new_group_unless_each_is_alone_in_it(fault):
    assert_expected_inline(
        fault.report("each_makes_only_its_own_group", 4),
        """\
mismatch: ranks disagree on the members of a new group

  ranks 0-1   making the group of ranks 0-1   test_faults.py:N   dist.new_group([0, 1] if rank < 2 else [2, 3])
  ranks 2-3   making the group of ranks 2-3   test_faults.py:N   dist.new_group([0, 1] if rank < 2 else [2, 3])

  Every rank must call new_group for every group, its own or not, in one order.""",
    )
    assert fault("each_makes_a_group_of_itself").outcome == "passed"


def test_an_own_connection_error_in_a_teardown_is_not_taken_for_a_lost_peer(fault):
    assert fault("own_connection_error_after_a_skip").outcome == "skipped, teardown error"


@pytest.mark.parametrize("method", ["get", "wait"])
def test_a_skip_outranks_a_wait_on_the_store(fault, method):
    name = f"test_skip_while_the_other_waits_on_the_store[{method}-{fault.backend}-2ranks]"
    assert fault.session[name].outcome == "skipped"


@pytest.mark.parametrize("wait", ["timed", "unchecked", "beside_a_thread"])
def test_a_skip_outranks_a_wait_that_proves_no_deadlock(fault, wait):
    name = f"test_skip_while_the_other_waits_unprovably[{wait}-{fault.backend}-2ranks]"
    assert fault.session[name].outcome == "skipped"


def test_a_rank_that_spins_in_the_body_fails_the_call_even_if_another_never_started(fault):
    result = fault("both_spin_at_once")
    assert (result.outcome, result.verdict[0]) == ("failed", "timeout")


def test_a_missing_fixture_is_named_in_the_headline(fault):
    headline = "error: ranks 0-1 failed: fixture 'not_defined' not found"
    assert fault("missing_fixture").text.startswith(headline)


def test_work_never_waited_for_passes_with_a_warning_that_cites_the_line(fault):
    assert fault("never_waited_for").outcome == "passed"
    warning = r"test_faults.py:\d+: RuntimeWarning: all_reduce SUM float32\[4\] .*never waited for"
    assert re.search(warning, fault.session.output)


def test_check_false_lets_an_unmatched_call_pass(fault):
    assert fault("unchecked_leftover").outcome == "passed"


def test_later_tests_run_and_the_session_fails(fault):
    assert fault("the_session_goes_on").outcome == "passed"
    assert fault.session.status == 1


def test_junit_carries_the_verdict(fault):
    name = f"test_exit_zero[{fault.backend}-2ranks]"
    case = ElementTree.parse(fault.session.folder / "junit.xml").find(
        f".//testcase[@name='{name}']"
    )
    properties = {each.get("name"): each.get("value") for each in case.iter("property")}
    assert properties == {
        "rank_failure": "crash",
        "rank_blamed": "1",
        "rank_reproduce": f"pytest 'test_faults.py::{name}' --ranks=2 "
        f"--rank-backend={fault.backend} --rank-seed=0",
    }


def test_the_reproduce_command_reproduces(fault):
    original = fault("one_of_four_disagrees", 4)
    again = paste(fault.session.folder, original.properties["rank_reproduce"])
    assert [result.verdict for result in again.results.values()] == [original.verdict]
