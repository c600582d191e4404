"""Tests that start their own ranks, and know nothing of rankwise.

Those of `Same` pass with and without `--rank-adopt`.
"""

import atexit
import multiprocessing
import os
import random
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.launcher import LaunchConfig, elastic_launch
from torch.testing._internal.common_distributed import MultiProcContinuousTest

IMPORTED_BY = os.getpid()
SPAWN = multiprocessing.get_context("spawn")
STATE = {"changed": False}
random.seed(7)


def join(rank, store, size=2, **options):
    method = f"file://{store}"
    dist.init_process_group("gloo", init_method=method, rank=rank, world_size=size, **options)


def in_world(rank, store, body):
    join(rank, store)
    return body(rank)


def total(rank):
    value = torch.tensor(rank + 1)
    dist.all_reduce(value)
    return value.item()


def dtypes_differ(rank):
    dist.all_reduce(torch.ones(4, dtype=(torch.float32, torch.int32)[rank]))


def sizes_differ(rank):
    dist.all_reduce(torch.ones(4 + 400 * rank))


def rank_1_returns(rank):
    dist.barrier()  # else rank 0 may still be connecting, and fail there
    if rank == 0:
        dist.barrier()


def rank_1_raises(rank):
    assert rank == 0, "only rank 0 gets past this"
    dist.barrier()


def rank_1_raises_last(rank):
    assert rank == 0, "only rank 0 gets past this"


def never_waited_for(rank):
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True)


def rank_1_dies(rank):
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def both_receive(rank):
    dist.recv(torch.ones(1), 1 - rank)


def from_environment(body):
    dist.init_process_group("gloo")
    return body(dist.get_rank())


def by_spawn(body, store, method="spawn"):
    mp.start_processes(in_world, (store, body), 2, start_method=method)


def by_fork(body, store):
    by_spawn(body, store, "fork")


def by_elastic(body, store):
    config = LaunchConfig(
        1, 1, 2, rdzv_backend="c10d", rdzv_endpoint="localhost:0", local_addr="localhost"
    )
    config.run_id, config.max_restarts = store.parent.name, 0
    return list(elastic_launch(config, from_environment)(body).values())


def by_pool(body, store):
    with multiprocessing.get_context("forkserver").Pool(2) as pool:
        return pool.starmap(in_world, [(rank, store, body) for rank in range(2)])


def by_executor(body, store):
    with ProcessPoolExecutor(2, SPAWN) as executor:
        return list(executor.map(in_world, range(2), [store] * 2, [body] * 2))


def started(target, *args):
    processes = [SPAWN.Process(target=target, args=(rank, *args)) for rank in range(2)]
    for process in processes:
        process.start()
    return processes


def by_processes(body, store):
    """It never looks at how they ended."""
    for process in started(in_world, store, body):
        process.join()


def put_result(rank, store, body, queue):
    queue.put(in_world(rank, store, body))


def by_queue(body, store):
    queue = SPAWN.Queue()
    processes = started(put_result, store, body, queue)
    return [queue.get() for _ in processes]


def in_child(function, *args):
    with SPAWN.Pool(1) as pool:
        return pool.apply(function, args)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def facts():
    return os.environ.get("SHAPE"), os.getcwd(), STATE["changed"], random.random()


def draw(rank, queue):
    queue.put(torch.rand(1).item())


def import_late(rank, queue):
    os.environ["RANK"] = str(rank)
    import reads_rank

    queue.put(reads_rank.RANK)


def end_untidily(rank, folder, tensor):
    STATE["file"] = open(folder / f"unclosed{rank}", "w")  # noqa: SIM115
    STATE["file"].write("kept")
    atexit.register((folder / f"atexit{rank}").touch)
    print(f"from child {rank}")
    tensor[rank] = 1
    sys.exit(3 + rank)


def time_out_on_purpose(rank, store):
    join(rank, store)
    group = dist.new_group(timeout=timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def change_places(rank, store):
    in_world(rank, store, total)
    dist.destroy_process_group()
    assert in_world(1 - rank, f"{store}2", total) == 3


class Same:
    __test__ = True

    @pytest.mark.parametrize("launch", [by_elastic, by_pool, by_executor, by_queue])
    def test_results(self, launch, store):
        assert launch(total, store) == [3, 3]

    def test_exception(self, store):
        with pytest.raises(mp.ProcessRaisedException):
            by_spawn(rank_1_raises, store)

    def test_signal(self, store):
        with pytest.raises(mp.ProcessExitedException, match="SIGKILL"):
            by_spawn(rank_1_dies, store)

    def test_mismatch_that_the_test_expects(self, store):
        with pytest.raises((mp.ProcessExitedException, mp.ProcessRaisedException)):
            by_spawn(sizes_differ, store)

    def test_timeout_on_purpose(self, store):
        mp.spawn(time_out_on_purpose, (store,), 2)

    def test_hang_that_the_test_ends(self, store):
        processes = started(in_world, store, both_receive)
        processes[0].join(3)
        for process in processes:
            process.terminate()
        processes[0].join()

    def test_second_world(self, store):
        mp.spawn(change_places, (store,), 2)

    def test_two_worlds_at_once(self, store):
        bodies = enumerate([total, rank_1_dies])
        worlds = [started(in_world, f"{store}{number}", body) for number, body in bodies]
        for process in [*worlds[0], *worlds[1]]:
            process.join()
        assert [process.exitcode for process in worlds[0]] == [0, 0]

    def test_rank_that_gets_its_task_late(self, store):
        with SPAWN.Pool(2) as pool:
            pool.starmap(join, [(0, store), (1, store)])
            first = pool.apply_async(total, [0])
            first.wait(3)
            assert pool.apply(total, [1]) == first.get() == 3

    def test_wait_for_another_executor(self, store):
        a, b, other = (ProcessPoolExecutor(1, SPAWN) for _ in range(3))
        with a, b, other:
            for future in [a.submit(join, 0, store), b.submit(join, 1, store)]:
                future.result()
            first = a.submit(total, 0)
            other.submit(time.sleep, 4).result()
            assert b.submit(total, 1).result() == first.result() == 3

    def test_no_group_surroundings(self, monkeypatch, tmp_path):
        monkeypatch.setitem(STATE, "changed", True)
        monkeypatch.setenv("SHAPE", "round")
        monkeypatch.chdir(tmp_path)
        assert in_child(facts) == ("round", str(tmp_path), False, random.Random(7).random())

    def test_no_group_import_after_setting_the_rank(self):
        import reads_rank

        queue = SPAWN.SimpleQueue()
        mp.spawn(import_late, (queue,), 2)
        assert {reads_rank.RANK, queue.get(), queue.get()} == {None, "0", "1"}

    def test_no_group_unseeded_draws_differ(self):
        queue = SPAWN.SimpleQueue()
        mp.spawn(draw, (queue,), 2)
        assert queue.get() != queue.get()

    def test_no_group_exit(self, tmp_path, capfd):
        tensor = torch.zeros(2).share_memory_()
        processes = started(end_untidily, tmp_path, tensor)
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [3, 4]
        assert tensor.tolist() == [1, 1]
        assert (tmp_path / "unclosed1").read_text() == "kept"
        assert (tmp_path / "atexit1").exists()
        assert "from child 1" in capfd.readouterr().out


def was_imported_here():
    return os.getpid() == IMPORTED_BY


def test_no_group_child_is_warm():
    assert not in_child(was_imported_here)


FAULTS = [
    *((launch, dtypes_differ) for launch in (by_spawn, by_fork, by_elastic, by_pool, by_executor)),
    (by_pool, sizes_differ),
    (by_processes, sizes_differ),
    (by_spawn, both_receive),
    (by_spawn, rank_1_returns),
    (by_elastic, rank_1_returns),
    (by_pool, rank_1_returns),
    (by_executor, rank_1_returns),
    (by_spawn, rank_1_raises),
    (by_pool, rank_1_raises),
    (by_pool, rank_1_raises_last),
    (by_queue, rank_1_raises),
    (by_pool, rank_1_dies),
    (by_pool, never_waited_for),
]


@pytest.mark.parametrize(("launch", "body"), FAULTS)
def test_fault(launch, body, store):
    launch(body, store)


def test_error_that_nobody_asks_about(store):
    by_processes(rank_1_raises, store)


def test_death_that_nobody_asks_about(store):
    by_processes(rank_1_dies, store)


def test_pytest_is_a_rank_itself(store):
    process = SPAWN.Process(target=in_world, args=(1, store, total))
    process.start()
    try:
        assert in_world(0, store, total) == 3
    finally:
        dist.destroy_process_group()
    process.join()


def own_rank(body):
    return body(dist.get_rank())


class TestKeptPool:
    @pytest.fixture(scope="class")
    @staticmethod
    def pool(tmp_path_factory):
        store = tmp_path_factory.mktemp("pool") / "store"
        with SPAWN.Pool(2) as pool:
            pool.starmap(join, [(0, store), (1, store)])
            yield pool

    def test_first(self, pool):
        assert pool.map(own_rank, [total] * 2) == [3, 3]

    def test_mismatch(self, pool):
        pool.map(own_rank, [dtypes_differ] * 2)

    def test_no_group_is_used(self, pool):
        assert pool.map(abs, [-1]) == [1]

    def test_after_a_mismatch(self, pool):
        assert pool.map(own_rank, [total] * 2) == [3, 3]

    def test_second_mismatch(self, pool):
        pool.map(own_rank, [dtypes_differ] * 2)


class Continuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def test_1_sum(self):
        assert total(self.rank) == 3

    def test_2_mismatch(self):
        dtypes_differ(self.rank)

    def test_3_error(self):
        rank_1_raises(self.rank)

    def test_4_after_an_error(self):
        assert total(self.rank) == 3
