"""How often a supervisor reads and probes, while ranks make call after call."""

import pytest

from rankwise.backends import GLOO, THREADS
from rankwise.launch.pace import Pace
from rankwise.rank.messages import Layout, Printed, Probe
from suites.harness.scripted import PASSES, SET_UP, FakeClock, ScriptedCrew, WaitFor, calls

CALLS = [(0, calls()), (1, calls())] * 20
ROUNDS = 200


def rest_after(reads, backend=GLOO):
    clock = FakeClock()
    pace = Pace(clock, Layout(2, backend, "cpu"))
    for news in reads:
        pace.note(news)
    pace.rest()
    return clock.now


@pytest.mark.parametrize(
    ("reads", "seconds"),
    [
        ([CALLS], 0),
        ([CALLS] * 2, 0.005),
        ([CALLS] * 100, 0.025),
        ([*[CALLS] * 100, [*CALLS, (0, Printed("stdout", b"loss"))]], 0.005),
        ([*[CALLS] * 100, CALLS * 5], 0),
        ([*[CALLS] * 100, []], 0),
    ],
    ids=["few calls", "more", "a long run", "output", "a flood", "silence"],
)
def test_a_rest_is_long_only_in_a_long_run_of_calls_that_sockets_can_hold(reads, seconds):
    assert rest_after(reads) == seconds


def test_thread_ranks_get_only_short_rests():
    assert rest_after([CALLS] * 100, THREADS) == 0.005


def looping(**fields):
    """Enough calls for the supervisor to rest, and then one for each of its reads."""
    return [*[calls(**fields)] * 64, *[calls(**fields), 0.001] * ROUNDS]


def test_ranks_that_keep_making_calls_are_not_probed_though_one_is_always_ahead():
    ahead = [*SET_UP, calls(), *looping(), *PASSES[2:]]
    crew = ScriptedCrew([ahead, [*SET_UP, *looping(), calls(), *PASSES[2:]]])
    assert crew.attempt().finish().passed
    assert crew.commands == []


def test_a_deadlock_is_found_soon_after_a_long_run_of_calls():
    passing = ScriptedCrew([[*SET_UP, *looping(), *PASSES[2:]]] * 2)
    passing.attempt().await_ruling()
    last = [[calls("recv", peer=peer), WaitFor(64 + ROUNDS)] for peer in (1, 0)]
    stuck = ScriptedCrew([[*SET_UP, *looping(), *each] for each in last])
    assert stuck.attempt().await_ruling().verdict.kind == "deadlock"
    assert stuck.clock.now - passing.clock.now < 0.1


def test_ranks_that_go_on_making_calls_after_a_mismatch_are_probed_for_their_stacks():
    crew = ScriptedCrew([[*SET_UP, calls(op), *looping()] for op in ("barrier", "all_reduce")])
    assert crew.attempt().await_ruling().verdict.kind == "mismatch"
    assert crew.clock.now < 0.6
    assert Probe() in crew.commands
