"""Programs that are wrong, each in one way."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import rankwise

pytestmark = pytest.mark.ranks(2)


def test_assert_while_the_other_waits(rank):
    assert [rank, "same"] == [0, "same"]
    dist.barrier()


def test_return_before_a_collective(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(4))


def test_all_reduce_against_broadcast(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(4))
    else:
        dist.broadcast(torch.ones(4), 0)


def test_shapes_differ(rank):
    dist.all_reduce(torch.ones(4 + 4 * rank))


def test_float_against_int(rank):
    dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))


def test_sum_against_max(rank):
    dist.all_reduce(torch.ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])


def test_both_receive_first(rank):
    dist.recv(torch.ones(4), 1 - rank)
    dist.send(torch.ones(4), 1 - rank)


def test_groups_in_opposite_order(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    dist.all_reduce(torch.ones(4), group=groups[rank])
    dist.all_reduce(torch.ones(4), group=groups[1 - rank])


def test_exit_zero(rank):
    if rank == 1:
        os._exit(0)


def test_segfault_at_the_end(rank):
    dist.barrier()
    if rank == 1:
        ctypes.string_at(0)


def test_one_skips_and_one_fails(rank):
    if rank == 0:
        pytest.skip("not here")
    time.sleep(0.3)
    raise ValueError("after the skip")


def test_unmet_raises(rank):
    with pytest.raises(ZeroDivisionError):
        _ = 1 / rank


def test_never_waited_for():
    dist.all_reduce(torch.ones(4), async_op=True)


def test_roots_differ(rank):
    dist.broadcast(torch.ones(4), rank)


def test_splits_differ(rank):
    dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2], [[2, 2], [1, 3]][rank])


def test_message_dtypes_differ(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1)
    else:
        dist.recv(torch.ones(4, dtype=torch.int32), 0)


def test_unmatched_async_call(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(4), async_op=True)


def test_group_made_by_one_member(rank):
    if rank == 0:
        dist.new_group([0, 1])


def test_ddp_backward_against_a_receive(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    if rank == 0:
        model(torch.ones(2)).sum().backward()
    else:
        dist.recv(torch.ones(4), 0)


def test_functional_wait_against_a_receive(rank):
    if rank == 0:
        functional.all_reduce(torch.ones(4), "sum", dist.group.WORLD).sum().item()
    else:
        dist.recv(torch.ones(4), 0)


def test_ddp_construction_against_a_receive(rank):
    if rank == 0:
        DistributedDataParallel(torch.nn.Linear(2, 2))
    else:
        dist.recv(torch.ones(4), 0)


def test_sys_exit(rank):
    if rank == 1:
        raise SystemExit(0)


def test_pytest_exit(rank):
    if rank == 1:
        pytest.exit("leaving", 0)


def test_killed_while_the_other_waits(rank):
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(4))


def test_hang_beside_a_traceback(rank):
    if rank == 1:
        raise KeyError("the real cause")
    while True:
        time.sleep(0.05)


def test_collective_in_finally(rank):
    try:
        if rank == 1:
            raise KeyError("the real cause")
        dist.all_reduce(torch.ones(4))
    finally:
        dist.barrier()


@pytest.fixture
def barrier_after():
    yield
    dist.barrier()


def test_failure_before_a_teardown_barrier(rank, barrier_after):
    assert rank == 0
    dist.all_reduce(torch.ones(4))


def test_skip_while_the_other_waits(rank, barrier_after):
    if rank == 1:
        pytest.skip("not on this rank")
    dist.all_reduce(torch.ones(4))


def endless():
    while True:
        pass


@pytest.mark.ranks(2, timeout=1)
def test_endless_loop(rank):
    dist.barrier()
    if rank == 1:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        endless()
    dist.all_reduce(torch.ones(4))


@pytest.mark.ranks(2, timeout=1)
def test_never_lets_go_of_the_gil(rank):
    dist.barrier()
    if rank == 1:
        sum(range(10**15))
    dist.all_reduce(torch.ones(4))


@pytest.mark.ranks(2, check=False, timeout=1)
def test_unchecked_deadlock(rank):
    dist.recv(torch.ones(4), 1 - rank)


@pytest.mark.ranks(2, check=False)
def test_unchecked_leftover(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(4), async_op=True).get_future()


@pytest.mark.ranks(4)
def test_one_of_four_disagrees(rank):
    dist.broadcast(torch.ones(8, 8), 0)
    loss = torch.ones(4, dtype=torch.float64 if rank == 2 else torch.float32)
    dist.all_reduce(loss)


@pytest.mark.ranks(4)
def test_two_in_a_cycle_and_two_behind(rank):
    if rank < 2:
        dist.recv(torch.ones(4), 1 - rank)
    dist.barrier()


@pytest.mark.xfail
def test_xfail_does_not_accept_a_crash(rank):
    if rank == 1:
        os.abort()


@pytest.mark.xfail
def test_xfail_does_not_accept_a_deadlock(rank):
    dist.recv(torch.ones(4), 1 - rank)


@pytest.mark.ranks(4)
def test_each_makes_only_its_own_group(rank):
    dist.new_group([0, 1] if rank < 2 else [2, 3])


def test_each_makes_a_group_of_itself(rank):
    dist.barrier(dist.new_group([rank]))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("leave", ["skip", "xfail"])
def test_a_cycle_beside(rank, leave):
    if rank == 0:
        getattr(pytest, leave)("not here")
    dist.recv(torch.ones(4), 3 - rank)


@pytest.fixture
def faulty_teardown(rank, kind):
    yield
    if kind == "mismatch":
        dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))
    elif kind == "deadlock":
        dist.recv(torch.ones(4), 1 - rank)
    else:
        assert rank == 0


@pytest.mark.parametrize("kind", ["mismatch", "deadlock", "error"])
def test_a_skip_then_a_teardown(rank, faulty_teardown, kind):
    if rank == 0 or kind != "error":
        pytest.skip("not here")


@pytest.mark.ranks(2, backend="gloo", timeout=1)
def test_deadlock_beside_a_thread(rank):
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
    dist.recv(torch.ones(4), 1 - rank)


def test_long_log():
    logging.warning("first %s last", "x" * 1_000_000)


def test_missing_fixture(not_defined):
    pass


def test_the_session_goes_on():
    dist.barrier()


def test_own_connection_error(rank):
    raise ConnectionResetError(104, "Connection reset by peer") if rank else KeyError("another")


def test_gloos_words_in_an_error_of_its_own(rank):
    raise (RuntimeError("Connection closed by peer") if rank else KeyError("another cause"))


@pytest.fixture
def lost_connection():
    yield
    raise ConnectionResetError(104, "Connection reset by peer")


def test_own_connection_error_after_a_skip(lost_connection):
    pytest.skip("no server")


@pytest.mark.parametrize("method", ["get", "wait"])
def test_skip_while_the_other_waits_on_the_store(rank, method):
    if rank == 0:
        pytest.skip("no data")
    store = dist.distributed_c10d._get_default_store()
    store.get("data") if method == "get" else store.wait(["data"])


@pytest.mark.parametrize("wait", ["timed", "unchecked", "beside_a_thread"])
def test_skip_while_the_other_waits_unprovably(rank, wait):
    if wait == "beside_a_thread":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    if rank == 0:
        pytest.skip("no data")
    with rankwise.unchecked() if wait == "unchecked" else contextlib.nullcontext():
        dist.monitored_barrier(timeout=timedelta(minutes=20) if wait == "timed" else None)


@pytest.mark.ranks(2, timeout=1)
def test_both_spin_at_once():
    endless()


def test_deadlock_beside_idle_pools(rank):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        queue = multiprocessing.Queue()
        queue.put("starts its feeder thread")
        dist.recv(torch.ones(4), 1 - rank)


@pytest.mark.ranks(2, backend="gloo")
def test_polling_for_a_rank_that_has_finished(rank):
    if rank == 0:
        work = dist.barrier(async_op=True)
        while not work.is_completed():
            time.sleep(0.01)


def test_a_chained_future_against_a_receive(rank):
    if rank == 0:
        dist.barrier(async_op=True).get_future().then(lambda _: None).wait()
    else:
        dist.recv(torch.ones(4), 0)
