"""What watching every collective costs, beside bare gloo."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

import rankwise
from benchmarks.table import Row, show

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


def read_calls():
    """The least that any checker in Python does: it takes what it needs from torch, and no more."""
    library = torch.library.Library("c10d", "IMPL")
    redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys, tensors, group, reduce_op, *others):
        (tensor,) = tensors
        _ = tensor.dtype, tensor.shape, tensor.stride(), tensor.device
        _ = dist.ProcessGroup.unbox(group), reduce_op._get_method("op")()
        _ = sys._getframe(3).f_lineno
        result = redispatch(keys & below, tensors, group, reduce_op, *others)
        _ = dist.Work.unbox(result[1])
        return result

    library.impl("allreduce_", kernel, "BackendSelect", with_keyset=True)
    return library


def bare_rank(store, hooked, rank):
    _library = hooked and read_calls()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    seconds = time_all_reduces()
    dist.destroy_process_group()
    return seconds


def bare_gloo(hooked=False):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with tempfile.TemporaryDirectory() as folder, context.Pool(2) as pool:
        return max(pool.map(partial(bare_rank, f"{folder}/store", hooked), (0, 1)))


def rows() -> Iterator[Row]:
    observed, bare, floor = [], [], []
    # Both rows share their peer, which runs between them.
    sides = [
        (observed, lambda: max(rankwise.run(time_all_reduces))),
        (bare, bare_gloo),
        (floor, partial(bare_gloo, hooked=True)),
    ]
    for _ in range(ROUNDS):
        for times, timer in sides:
            times.append(timer())
        sides.reverse()
    yield Row(f"{CALLS:,} small all-reduces, observed", "bare gloo", 1.3, observed, bare)
    yield Row("Its floor: a Python kernel that only reads the call", "bare gloo", None, floor, bare)


if __name__ == "__main__":
    show(rows())
