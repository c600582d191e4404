"""The series of a test that injects faults, and the rules for a dying job, with no process."""

import pytest

from rankwise.backends import GLOO, THREADS
from rankwise.launch.outcome import Finding, Outcome
from rankwise.launch.series import Schedules
from rankwise.launch.sweep import Sweep
from rankwise.rank.messages import Leave
from rankwise.verdict import race
from rankwise.verdict.events import Entered, Exited, Finished, GaveUp, PhaseEnded, Raced, Stalled
from rankwise.verdict.injected import Block, Cause, Fault, Injected, Raised, Struck, Target
from rankwise.verdict.signature import Group, Signature
from rankwise.verdict.verdicts import Verdict
from suites.harness.scripted import PASSES, SET_UP, SITE, ScriptedCrew, WaitFor, calls, fails

NOW = 100.0  # on the ranks' clock
SIGKILLED = Exited("was killed by SIGKILL", ())
FAILURE = Finding.of(Verdict("error", (0,), "call", "KeyError", ""))


def struck(fault):
    return Struck(fault, "before barrier", SITE, NOW)


def raises(cause, time=NOW + 1):
    return [Raised(cause, time), *fails()]


KILLED = [*SET_UP, struck(Fault.KILL), SIGKILLED]
GOT_AN_ERROR = [*SET_UP, struck(Fault.ERROR)]
GOES_ON = PASSES[len(SET_UP) :]


def block(rank, points, swept=True, at=None, earlier=0, site=SITE):
    return rank, Block(earlier, site, Fault.KILL, swept, at, earlier, points)


def run(sweep, blocks, failing=(), unreached=()):
    """Each attempt as (seed, target or "restart"), and the test's outcome."""
    tried, variation = [], sweep.first()
    while variation:
        target, restarts = variation.injection
        name = "restart" if restarts else target and str(target)
        tried.append((variation.seed, name))
        dies = target is not None and name not in unreached
        injected = Injected(() if restarts else blocks, struck(Fault.KILL) if dies else None, dies)
        of_test = FAILURE if restarts and str(sweep.target) in failing else None
        outcome = Outcome(({}, {}), of_test, injected=injected)
        variation = sweep.after(outcome)
    return tried, sweep.conclude(outcome)


def targets(tried):
    return [name for _, name in tried if name not in (None, "restart")]


def test_each_schedule_is_counted_and_then_killed_at_every_point():
    sweep = Sweep(Schedules(7, 2))
    tried, outcome = run(sweep, (block(0, 2), block(1, 1)))
    one = [None, "0:1", "restart", "0:2", "restart", "1:1", "restart"]
    assert tried == [(seed, name) for seed in (7, 8) for name in one]
    assert (outcome.passed, sweep.tally) == (True, "survived 6 of 6 points")
    assert sweep.doubt(outcome) == ""


def test_a_test_with_no_block_runs_once_for_each_schedule():
    sweep = Sweep(Schedules(0, 2), Target(0, 1))
    assert run(sweep, ())[0] == [(0, None), (1, None)]
    assert sweep.tally == sweep.story == ""


def test_the_first_failure_ends_the_sweep():
    sweep = Sweep(Schedules(0, 3))
    tried, outcome = run(sweep, (block(0, 1), block(1, 9)), failing=["1:3"])
    assert tried[-2:] == [(0, "1:3"), (0, "restart")]
    assert not outcome.passed
    assert sweep.story.startswith(
        "rank 1 was killed at point 3 of 9, before barrier at train.py:41"
    )


def test_a_skip_after_the_restart_is_an_error_that_names_the_point():
    sweep = Sweep(Schedules(0, 1))
    sweep.first()
    sweep.after(Outcome(({},), injected=Injected((block(0, 2),))))
    sweep.after(Outcome(({},), injected=Injected((), struck(Fault.KILL), died=True)))
    skipped = Outcome(({},), Finding("call", None, PhaseEnded("call", "skipped")))
    assert sweep.after(skipped) is None
    assert "skipped at point 0:1" in str(sweep.conclude(skipped).verdict)


def test_at_counts_within_its_block():
    blocks = block(0, 3, at=[2]), block(0, 3, at=range(2, 10**12), earlier=3), block(1, 3, False)
    assert targets(run(Sweep(Schedules(0, 1)), blocks)[0]) == ["0:2", "0:5", "0:6"]


def test_a_replay_tries_one_point_of_however_many():
    assert targets(run(Sweep(Schedules(0, 1), Target(0, 1500)), (block(0, 2000),))[0]) == ["0:1500"]


@pytest.mark.parametrize(
    ("blocks", "replay", "text"),
    [
        ((block(0, 0), block(1, 0)), None, "train.py:41 has no point, so"),
        ((block(0, 1), block(0, 0, site=SITE._replace(number=50))), None, ":50 has no point"),
        ((block(0, 2, swept=False), block(1, 0)), None, "It has points on rank 0"),
        ((block(0, 500), block(1, 501)), None, "1,001 points"),
        ((block(0, 2),), Target(0, 3), "rank 0 has points 1-2"),
        ((block(0, 2),), Target(5, 1), "rank 5 has no point"),
    ],
)
def test_refusals_come_before_any_fault(blocks, replay, text):
    tried, outcome = run(Sweep(Schedules(0, 2), replay), blocks)
    assert tried == [(0, None)]
    assert text in str(outcome.verdict)


def test_a_thousand_points_are_not_too_many():
    tried, outcome = run(Sweep(Schedules(0, 1)), (block(0, 500), block(1, 500)))
    assert (len(targets(tried)), outcome.passed) == (1000, True)


def test_a_point_that_is_not_reached_does_not_count_as_survived():
    sweep = Sweep(Schedules(0, 1))
    _, outcome = run(sweep, (block(0, 3),), unreached=["0:2"])
    assert (outcome.passed, sweep.tally) == (True, "survived 2 of 3 points, and did not reach 1")
    assert "injected nothing at 1 of 3 points" in sweep.doubt(outcome)


def test_one_block_does_not_cover_for_another_that_injected_nothing():
    sweep = Sweep(Schedules(0, 1))
    later = block(0, 2, at=[3], earlier=1, site=SITE._replace(number=50))
    _, outcome = run(sweep, (block(0, 1), later))
    assert "injected nothing at train.py:50" in sweep.doubt(outcome)


class MortalCrew(ScriptedCrew):
    """Its ranks exit when they are told to leave."""

    def tell(self, command, rank=None):
        super().tell(command, rank)
        if isinstance(command, Leave):
            self._scripts[rank] = [SIGKILLED]


def end_of(*scripts, backend=GLOO, timeout=300):
    """What came of an attempt, and how many seconds it took."""
    crew = MortalCrew(scripts, backend=backend)
    outcome = crew.attempt(timeout).await_ruling()
    if outcome.verdict:
        return (outcome.verdict.kind, outcome.verdict.blamed), crew.clock.now
    assert outcome.injected.died != outcome.passed
    return "died" if outcome.injected.died else "passed", crew.clock.now


@pytest.mark.parametrize(
    ("survivor", "end"),
    [
        (PASSES, "died"),
        ([*SET_UP, *raises(Cause.OTHER)], "died"),
        ([*SET_UP, Raised(Cause.OTHER, NOW + 1), *fails(outcome="xfailed")], "died"),
        ([*SET_UP, *fails(outcome="skipped")], "died"),
        ([*SET_UP, 5, *raises(Cause.BUG)], ("error", (0,))),
        ([*SET_UP, Raised(Cause.BUG, NOW + 1), *raises(Cause.OTHER)], ("error", (0,))),
        ([*SET_UP, *raises(Cause.OTHER, time=NOW - 1)], ("error", (0,))),
        ([*SET_UP, *fails()], ("error", (0,))),
        ([*SET_UP, 5, SIGKILLED], ("crash", (0,))),
    ],
)
def test_after_a_kill_only_a_real_fault_gets_a_verdict(survivor, end):
    found, seconds = end_of(survivor, KILLED)
    assert found == end
    assert seconds < 6


@pytest.mark.parametrize("timeout", [2, 300])
def test_handlers_get_ten_seconds_whatever_the_timeout(timeout):
    end, seconds = end_of([*SET_UP, 1000], KILLED, timeout=timeout)
    assert end == "died"
    assert 10 <= seconds < 11


def test_somebody_elses_limit_ends_the_sweep_with_a_timeout():
    attempt = MortalCrew([[*SET_UP, 1000], KILLED]).attempt()
    attempt.await_setup()
    assert attempt.time_out().verdict.headline.startswith("timeout: rank 0 still running")


def test_a_mismatch_is_real_unless_the_ranks_had_lost_a_member_of_its_group():
    def call(op, members):
        return Entered(Group(str(members), members), Signature(op), SITE)

    def end(before, members):
        first = [*SET_UP, *before, 1, call("barrier", members), *raises(Cause.OTHER)]
        second = [*SET_UP, *before, 1, call("all_reduce", members), *raises(Cause.OTHER)]
        return end_of(first, second, KILLED)[0]

    lost_it = [calls(size=3), GaveUp(0)]
    assert end(lost_it, range(3)) == "died"
    assert end(lost_it, range(2)) == ("mismatch", (0, 1))
    assert end([], range(3)) == ("mismatch", (0, 1))


@pytest.mark.parametrize(
    ("other", "victim", "end"),
    [
        (GOES_ON, GOES_ON, "passed"),
        (GOES_ON, raises(Cause.INJECTED), "died"),
        (raises(Cause.OTHER), [1, *raises(Cause.INJECTED)], "died"),
        (raises(Cause.GAVE_UP), raises(Cause.GAVE_UP), "died"),
        (GOES_ON, raises(Cause.GAVE_UP), ("error", (1,))),
        (raises(Cause.OTHER), raises(Cause.OTHER), ("error", (0, 1))),
        (raises(Cause.BUG), raises(Cause.INJECTED), ("error", (0,))),
        ([calls(), WaitFor(0)], GOES_ON, ("deadlock", (1,))),
        (GOES_ON, [SIGKILLED], ("crash", (1,))),
    ],
)
def test_a_job_starts_again_only_if_it_dies_of_its_error(other, victim, end):
    assert end_of([*SET_UP, *other], [*GOT_AN_ERROR, *victim])[0] == end


def test_a_finally_block_that_meets_another_call_is_a_mismatch():
    in_finally = calls("barrier")._replace(handling="RuntimeError")
    victim = [*GOT_AN_ERROR, in_finally, *raises(Cause.INJECTED)]
    assert end_of([*SET_UP, calls("all_reduce"), WaitFor(0)], victim)[0] == ("mismatch", (0, 1))


def test_a_race_in_a_handler_is_real():
    access = race.Access("stream 1", 0, True, "float32[4]", "fill_", None, None)
    raced = Raced(race.Race(race.Cause.STREAMS, access, access), SITE, SITE)
    assert end_of([*SET_UP, 1, raced, *GOES_ON], KILLED)[0] == ("race", (0,))


def test_a_delay_excuses_nothing():
    victim = [*SET_UP, struck(Fault.DELAY), *raises(Cause.GAVE_UP)]
    assert end_of(victim)[0] == ("error", (0,))


def test_a_failure_in_the_teardown_of_a_survivor_is_real():
    teardown = [Raised(Cause.BUG, NOW + 1), PhaseEnded("teardown", "failed"), Finished(False)]
    assert end_of([*PASSES[:3], *teardown], KILLED)[0] == ("error", (0,))


def test_thread_ranks_die_at_once():
    everyone = SIGKILLED._replace(everyone=True)
    killed = [*SET_UP, struck(Fault.KILL), everyone]
    stalled = [*GOT_AN_ERROR, Raised(Cause.INJECTED, NOW + 1), fails()[0], Stalled(False)]
    for victim in (killed, stalled):
        end, seconds = end_of([*SET_UP, calls(), WaitFor(0)], victim, backend=THREADS)
        assert (end, seconds < 1) == ("died", True)
    crashed = [*stalled[:-1], everyone]
    assert end_of([*SET_UP, 1000], crashed, backend=THREADS)[0] == ("crash", (1,))
