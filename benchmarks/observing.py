"""What watching every collective costs, beside bare gloo."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

import rankwise
from benchmarks.table import Row, beside, show

CALLS, ROUNDS = 10_000, 5


def time_all_reduces():
    tensor = torch.empty(1)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(tensor.fill_(1))
    seconds = time.perf_counter() - start
    assert tensor.item() == 2
    return seconds


def bare_rank(store, policy, rank):
    os.sched_setscheduler(0, policy, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    seconds = time_all_reduces()
    dist.destroy_process_group()
    return seconds


def bare_gloo(policy):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with tempfile.TemporaryDirectory() as folder, context.Pool(2) as pool:
        return max(pool.map(partial(bare_rank, f"{folder}/store", policy), (0, 1)))


def rows() -> Iterator[Row]:
    bare, batched, observed = beside(
        lambda: max(rankwise.run(time_all_reduces)),
        partial(bare_gloo, os.SCHED_OTHER),
        partial(bare_gloo, os.SCHED_BATCH),
        rounds=ROUNDS,
    )
    yield Row(f"{CALLS:,} small all-reduces, observed", "bare gloo", 1.3, observed, bare)
    yield Row("The same", "bare gloo, scheduled as ranks are", None, observed, batched)


if __name__ == "__main__":
    show(rows())
