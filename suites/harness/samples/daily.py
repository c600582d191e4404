"""Run under -W error. Each name says how the test should end."""

import functools
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import rankwise

ranked = pytest.mark.ranks(2)
apart = logging.getLogger("apart")
apart.propagate = False


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def fail_soon():
    time.sleep(0.2)
    raise ZeroDivisionError("in a thread")


class Unclosed:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        raise ValueError("never closed")


@ranked
def test_passed_then_teardown_error_in_a_late_thread(rank):
    dist.barrier()
    if rank == 1:
        threading.Thread(target=fail_soon).start()


@ranked
def test_passed_then_teardown_error_in_a_timers_thread(rank):
    if rank == 1:
        threading.Timer(0.1, lambda: threading.Thread(target=fail_soon).start()).start()


@ranked
def test_passed_then_teardown_error_in_a_cycle(rank):
    if rank == 1:
        Unclosed()


@pytest.fixture
def unclosed():
    return Unclosed()


@ranked
def test_passed_then_teardown_error_in_a_fixtures_cycle(unclosed):
    pass


POOLS = []


@ranked
def test_passed_with_an_idle_pool_and_a_thread_that_ends():
    POOLS.append(ThreadPoolExecutor())
    POOLS[-1].submit(int).result()
    threading.Thread(target=lambda: time.sleep(0.1)).start()


@pytest.mark.ranks(2, backend="gloo")
def test_passed_with_a_thread_that_never_ends():
    threading.Thread(target=lambda: time.sleep(600), name="endless").start()


@pytest.fixture
def made_late():
    logger = logging.getLogger("made late")
    logger.propagate = False
    return logger


@pytest.mark.ranks(3)
def test_passed_loggers_that_do_not_propagate(rank, made_late, caplog, record_property):
    apart.warning("early %d", rank)
    dist.barrier()
    made_late.warning("late %d", rank)
    record_property("logged", gathered(caplog.messages))


@pytest.fixture
def propagating(monkeypatch):
    monkeypatch.setattr(apart, "propagate", True)


@ranked
def test_passed_a_logger_that_was_made_to_propagate(propagating, caplog):
    apart.warning("once")
    assert caplog.messages == ["once"]


@ranked
@settings(max_examples=15)
@given(rows=st.lists(st.integers()), data=st.data())
def test_passed_given(rank, rows, data):
    assume(len(rows) != 1)
    drawn = rows, data.draw(st.floats(allow_nan=False))
    if rank == 1 and not rows:
        time.sleep(0.3)  # past the default deadline
    assert gathered(drawn) == [drawn, drawn]


@ranked
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(size=st.integers(1, 100))
def test_failed_given_on_one_rank(rank, size, tmp_path):
    dist.all_reduce(torch.ones(size))
    assert rank == 0 or size < 50


def decorated(test):
    return functools.wraps(test)(lambda **fixtures: test(**fixtures))


@ranked
@decorated
@given(number=st.integers())
def test_passed_given_below_a_decorator(number):
    assert gathered(number) == [number, number]


class TestCase(rankwise.RankTestCase):
    @settings(max_examples=5)
    @given(number=st.integers())
    def test_passed_given(self, number):
        self.assertEqual(gathered(number), [number, number])
