"""What a test costs on rankwise, beside torch's harnesses."""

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
from benchmarks.stopwatch import ROOT, time_pytest
from benchmarks.table import Row, interleave, show

CALLS = 10_000

ours = partial(time_pytest, "ours")


def peer(subject, **options):
    return time_pytest(subject, "-p", "no:rankwise", **options)


def fresh_ranks(ranks):
    times = interleave(
        lambda: ours(tests=41, ranks=ranks).one_more_test,
        lambda: peer("multi_process", tests=3, ranks=ranks).one_more_test,
        rounds=3,
    )
    return Row(f"One more test, {ranks} fresh gloo ranks", "MultiProcessTestCase", 1 / 50, *times)


def reused_ranks(backend, subject, name, target):
    times = interleave(
        lambda: ours("--rank-reuse", f"--rank-backend={backend}", tests=200).seconds,
        lambda: peer(subject, tests=200).seconds,
        rounds=5,
    )
    return Row(f"200 tests, whole command, 2 reused ranks on {backend}", name, target, *times)


def many_threads():
    options = {"program": "all_reduce", "tests": 2, "ranks": 1024}
    times = interleave(
        lambda: ours("--rank-backend=threads", **options).one_more_test,
        lambda: peer("multi_threaded", **options).one_more_test,
        rounds=3,
    )
    return Row("One more all-reduce test, 1,024 thread ranks", "MultiThreadedTestCase", 0.5, *times)


def time_all_reduces():
    tensor = torch.empty(1)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(tensor.fill_(1))
    seconds = time.perf_counter() - start
    assert tensor.item() == 2
    return seconds


def bare_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    print(time_all_reduces())
    dist.destroy_process_group()


def bare_gloo():
    with tempfile.TemporaryDirectory() as folder:
        program = "from benchmarks.harness import bare_rank; bare_rank({}, {!r})"
        commands = [[sys.executable, "-c", program.format(r, f"{folder}/store")] for r in (0, 1)]
        start = partial(subprocess.Popen, stdout=subprocess.PIPE, cwd=ROOT)
        ranks = [start(c, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}) for c in commands]
        return max(float(rank.communicate()[0].split()[-1]) for rank in ranks)


def observing():
    times = interleave(lambda: max(rankwise.run(time_all_reduces)), bare_gloo, rounds=7)
    return Row(f"{CALLS:,} small all-reduces, observed", "bare gloo", 1.1, *times)


def idle_plugin():
    times = interleave(
        lambda: time_pytest("unranked").seconds, lambda: peer("unranked").seconds, 21
    )
    return Row("A session with no ranked test", "no plugin", 0.03, *times, extra_seconds=True)


def rows() -> Iterator[Row]:
    yield fresh_ranks(2)
    yield fresh_ranks(4)
    yield reused_ranks("gloo", "continuous", "MultiProcContinuousTest", 0.8)
    yield reused_ranks("threads", "multi_threaded", "MultiThreadedTestCase", 1.0)
    yield many_threads()
    yield observing()
    yield idle_plugin()


if __name__ == "__main__":
    show(rows())
