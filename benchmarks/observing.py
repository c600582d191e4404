"""What watching every collective costs, beside bare gloo."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

import rankwise
from benchmarks.stopwatch import ROOT
from benchmarks.table import Row, interleave, show

CALLS, ROUNDS = 10_000, 7


def time_all_reduces():
    tensor = torch.empty(1)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(tensor.fill_(1))
    seconds = time.perf_counter() - start
    assert tensor.item() == 2
    return seconds


def pass_through():
    """The least that sees every call from Python: a kernel that only passes it on."""
    library, op = torch.library.Library("c10d", "IMPL"), torch.ops.c10d.allreduce_.default
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys, *args):
        return op.redispatch(keys & below, *args)

    library.impl("allreduce_", kernel, "BackendSelect", with_keyset=True)
    return library


def bare_rank(rank, store, hooked):
    _library = hooked and pass_through()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    print(time_all_reduces())
    dist.destroy_process_group()


def bare_gloo(hooked=False):
    with tempfile.TemporaryDirectory() as folder:
        program = "from benchmarks.observing import bare_rank; bare_rank({}, {!r}, {})"
        programs = [program.format(rank, f"{folder}/store", hooked) for rank in (0, 1)]
        start = partial(subprocess.Popen, stdout=subprocess.PIPE, cwd=ROOT)
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [start([sys.executable, "-c", each], env=environment) for each in programs]
        return max(float(rank.communicate()[0].split()[-1]) for rank in ranks)


def rows() -> Iterator[Row]:
    times = interleave(lambda: max(rankwise.run(time_all_reduces)), bare_gloo, ROUNDS)
    yield Row(f"{CALLS:,} small all-reduces, observed", "bare gloo", 1.1, *times)
    times = interleave(partial(bare_gloo, hooked=True), bare_gloo, ROUNDS)
    yield Row("Its floor: through a Python kernel that does nothing", "bare gloo", None, *times)


if __name__ == "__main__":
    show(rows())
