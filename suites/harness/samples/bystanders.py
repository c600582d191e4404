"""Tests that have other children beside their ranks, and know nothing of rankwise."""

import multiprocessing
import queue
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")
LONGER_THAN_A_PROOF = 3


def put_result(rank, store, results):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    dist.barrier()  # else either may find that the other has gone while it connects
    if rank == 1:
        result = 1 / 0
        results.put(result)


def start_ranks(results, tmp_path):
    for rank in range(2):
        FORK.Process(target=put_result, args=(rank, tmp_path / "store", results)).start()


def result_of_rank_1(results, tmp_path, **limit):
    start_ranks(results, tmp_path)
    return results.get(**limit)


def put_late(results):
    time.sleep(LONGER_THAN_A_PROOF)
    results.put(1)


def test_hangs_in_a_managers_queue(tmp_path):
    with FORK.Manager() as manager:
        result_of_rank_1(manager.Queue(), tmp_path)


def test_hangs_on_a_full_queue(tmp_path):
    with FORK.Manager() as manager:
        start_ranks(None, tmp_path)
        tasks = manager.Queue(1)
        tasks.put(0), tasks.put(1)


def test_hangs_for_a_pools_rank(tmp_path):
    with FORK.Manager() as manager, FORK.Pool(2) as pool:
        results = manager.Queue()
        pool.starmap_async(put_result, [(rank, tmp_path / "store", results) for rank in range(2)])
        results.get()


def test_hangs_beside_idle_pools(tmp_path):
    with FORK.Pool(1) as pool, ProcessPoolExecutor(1, FORK) as executor:
        assert pool.apply(abs, [-1]) == executor.submit(abs, -1).result()
        result_of_rank_1(FORK.Queue(), tmp_path)


def test_hangs_beside_a_server(tmp_path):
    server = FORK.Process(target=time.sleep, args=(600,))
    server.start()
    try:
        result_of_rank_1(FORK.Queue(), tmp_path)
    finally:
        server.kill()


def test_gives_up_by_itself(tmp_path):
    with FORK.Manager() as manager, pytest.raises(queue.Empty):
        result_of_rank_1(manager.Queue(), tmp_path, timeout=LONGER_THAN_A_PROOF)


def test_gives_up_at_a_barrier(tmp_path):
    with FORK.Manager() as manager, pytest.raises(threading.BrokenBarrierError):
        start_ranks(None, tmp_path)
        manager.Barrier(2, timeout=LONGER_THAN_A_PROOF).wait()


def test_is_answered_by_a_task(tmp_path):
    with FORK.Manager() as manager, FORK.Pool(1) as pool:
        results = manager.Queue()
        pool.apply_async(put_late, [results])
        assert result_of_rank_1(results, tmp_path) == 1


def test_is_answered_by_an_initializer(tmp_path):
    results = FORK.Queue()
    with FORK.Pool(1, put_late, [results]):
        assert result_of_rank_1(results, tmp_path) == 1
