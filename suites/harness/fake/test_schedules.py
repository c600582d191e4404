"""Schedules repeat exactly, find races, and scale."""

import ctypes
import resource
import shlex

import pytest
import torch
import torch.distributed as dist

import rankwise


def race(log):
    """Return the order in which ranks ran, and results that depend on it."""
    rank, total = dist.get_rank(), torch.zeros(100)
    for _ in range(4):
        with log.open("a") as file:
            file.write(str(rank))
        if rank:
            dist.send(torch.randn(100), 0)
        else:
            for _ in range(dist.get_world_size() - 1):
                dist.recv(part := torch.empty(100))
                total += part
    dist.barrier()
    return log.read_text(), total.tolist()


def test_a_seed_fixes_the_order_and_every_bit(tmp_path):
    first, again, other = (
        rankwise.run(race, tmp_path / name, ranks=4, backend="threads", seed=seed)
        for name, seed in [("first", 1), ("again", 1), ("other", 2)]
    )
    assert first == again
    assert first[0][0] != other[0][0]


RACES = """
import pytest, torch, torch.distributed as dist

pytestmark = pytest.mark.ranks(2)

def test_missing_barrier(rank, shared_tmp_path):
    if rank == 0:
        (shared_tmp_path / "data").write_text("ready")
    else:
        assert (shared_tmp_path / "data").read_text() == "ready"

def test_result_read_before_wait(rank):
    total = torch.ones(1)
    work = dist.all_reduce(total, async_op=True)
    seen = total.item()
    work.wait()
    assert rank == 0 or seen == 2

def test_result_read_before_its_future():
    total = torch.ones(1)
    future = dist.all_reduce(total, async_op=True).get_future()
    seen = total.item()
    future.wait()
    assert seen == 2

def test_buffer_reused_before_wait(rank):
    buffer = torch.full((1,), 1.0 - rank)
    if rank == 0:
        work = dist.isend(buffer, 1)
        buffer.zero_()
        work.wait()
    else:
        dist.recv(buffer, 0)
        assert buffer == 1

def test_with_the_barrier(rank, shared_tmp_path):
    if rank == 0:
        (shared_tmp_path / "data").write_text("ready")
    dist.barrier()
    assert (shared_tmp_path / "data").read_text() == "ready"
"""


@pytest.mark.slow
def test_races_are_found_within_20_schedules_and_replay(pytester):
    pytester.makepyfile(test_races=RACES)
    options = ["--rank-backend=threads", "--rank-schedules=20"]
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(failed=4, passed=1)
    result.stdout.no_fnmatch_line("FAILED*test_with_the_barrier*")

    command = next(line for line in result.outlines if "reproduce:" in line and "missing_" in line)
    replay = pytester.runpytest_subprocess(*shlex.split(command)[2:])
    replay.assert_outcomes(failed=1)
    replay.stdout.fnmatch_lines(["*FileNotFoundError*"])


def segfault():
    ctypes.string_at(0)


def loop_for_ever():
    while True:
        pass


@pytest.mark.parametrize(
    ("fault", "timeout", "kind"), [(segfault, 60, "crash"), (loop_for_ever, 0.5, "timeout")]
)
def test_a_fault_that_takes_every_rank_blames_the_one_that_was_running(fault, timeout, kind):
    def program():
        dist.barrier()
        if dist.get_rank() == 1:
            fault()
        dist.barrier()

    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run(program, ranks=3, backend="threads", timeout=timeout)
    assert (caught.value.kind, list(caught.value.blamed)) == (kind, [1])
    assert rankwise.run(dist.get_rank, backend="threads") == [0, 1]


def all_reduce_and_measure():
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@pytest.mark.skipif("sys.platform != 'linux'", reason="ru_maxrss is in other units elsewhere")
def test_memory_grows_in_proportion_to_the_ranks_and_1024_fit_in_1_gb():
    peaks = {}
    for size in (1, 103, 1024):
        results = rankwise.run(all_reduce_and_measure, ranks=size, backend="threads")
        totals, sizes = zip(*results, strict=True)
        assert set(totals) == {size}
        peaks[size] = max(sizes)

    assert peaks[1024] < 1e9
    assert peaks[1024] - peaks[1] < 15 * (peaks[103] - peaks[1])
