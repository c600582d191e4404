"""A wait that ends by itself is no deadlock, and `unchecked()` covers the rest."""

import contextlib
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise

BOTH = ["gloo", "threads"]
LIMIT = timedelta(seconds=1)  # longer than the supervisor waits once it believes in a deadlock

on_both = pytest.mark.ranks(2, backend=BOTH, only=True)


@on_both
def test_a_receive_that_times_out_after_its_sender_has_finished(rank):
    group = dist.new_group()
    if rank == 0:
        work = dist.irecv(torch.ones(1), 1, group)
        time.sleep(LIMIT.total_seconds())
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            work.wait(LIMIT)


@on_both
def test_a_monitored_barrier_that_finds_its_straggler(rank):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass"):
            dist.monitored_barrier(group, timeout=LIMIT)
    dist.barrier()


@on_both
def test_a_call_in_a_group_with_a_short_timeout(rank):
    dist.barrier()
    group = dist.new_group(timeout=4 * LIMIT)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


@on_both
def test_unchecked_calls_may_differ_or_stay_unmatched(rank):
    group = dist.new_group()
    with rankwise.unchecked():
        with contextlib.suppress(RuntimeError):  # which only thread ranks raise
            dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][rank]))
        if rank == 0:
            work = dist.barrier(group, async_op=True)
            deadline = time.monotonic() + LIMIT.total_seconds()
            while time.monotonic() < deadline:
                assert not work.is_completed()
            work.get_future()


@pytest.mark.ranks(2, backend="gloo", only=True)
def test_a_timeout_that_is_set_later_and_handled_beside_a_thread(rank):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(LIMIT, group)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            dist.all_reduce(torch.ones(1), group=group)


def failure(program, backend, **options):
    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run(program, backend=backend, **{"timeout": 60, **options})
    return caught.value


def differ_after_an_unchecked_block():
    with rankwise.unchecked():
        dist.barrier()
    dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()])


def hang_in_an_unchecked_block():
    with rankwise.unchecked():
        dist.recv(torch.ones(1), 1 - dist.get_rank())


def wait_again_with_no_limit():
    if dist.get_rank() == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(milliseconds=10))
        work.wait()


def count_on_a_long_timeout():
    group = dist.new_group(timeout=timedelta(minutes=2))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError):
            dist.barrier(group)


def never_wait_in_a_group_with_a_short_timeout():
    dist.barrier()
    group = dist.new_group(timeout=10 * LIMIT)
    if dist.get_rank() == 0:
        dist.barrier(group, async_op=True)


def leave_a_timeout_unhandled():
    if dist.get_rank() == 0:
        dist.irecv(torch.ones(1), 1).wait(timedelta(milliseconds=10))


@pytest.mark.parametrize("backend", BOTH)
@pytest.mark.parametrize(
    ("program", "kind", "blamed", "advised"),
    [
        (differ_after_an_unchecked_block, "mismatch", (0, 1), False),
        (wait_again_with_no_limit, "deadlock", (1,), False),
        (count_on_a_long_timeout, "deadlock", (1,), True),
        (never_wait_in_a_group_with_a_short_timeout, "deadlock", (1,), False),
    ],
)
def test_what_is_still_a_fault(backend, program, kind, blamed, advised):
    error = failure(program, backend)
    assert (error.kind, error.blamed) == (kind, blamed)
    assert ("`with rankwise.unchecked():`" in str(error)) == advised


@pytest.mark.parametrize("backend", BOTH)
def test_an_unchecked_hang_is_a_timeout(backend):
    assert failure(hang_in_an_unchecked_block, backend, timeout=1).kind == "timeout"


@pytest.mark.parametrize("backend", BOTH)
def test_a_timeout_that_is_not_handled_names_the_rank_that_never_came(backend):
    error = failure(leave_a_timeout_unhandled, backend)
    assert error.kind == "error"
    assert "rank 0   never joined by rank 1   recv float32[1] from 1" in str(error)


@pytest.mark.ranks(2, backend="threads", only=True)
def test_on_threads_a_long_timeout_expires_inside_an_unchecked_block():
    with rankwise.unchecked():
        count_on_a_long_timeout()


def test_outside_a_rank_the_block_just_runs():
    with rankwise.unchecked() as nothing:
        assert nothing is None
