"""The time of one small op on a sharded tensor, beside DTensor's, at 2 ranks."""

import itertools
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh

import rankwise
import shardwise as sw
from benchmarks.table import Row, interleave, show

ROUNDS = 15
HITS_A_ROUND = 2000
MISSES_A_ROUND = 10

# Of two row-sharded matrices and a replicated one. None of these needs communication.
OPS: dict[str, Callable] = {
    "add": lambda a, b, w: a + b,
    "times a number": lambda a, b, w: a * 0.5,
    "cast": lambda a, b, w: a.to(torch.bfloat16),
    "matmul": lambda a, b, w: a @ w,
}


def operands(mesh, height):
    """The same values as ShardedTensors and as DTensors."""
    wholes = [torch.randn(height, 8), torch.randn(height, 8), torch.randn(8, 8)]
    return [
        [
            distribute(whole, mesh, [placement])
            for whole, placement in zip(wholes, [rows, rows, everywhere], strict=True)
        ]
        for distribute, rows, everywhere in [
            (sw.distribute, sw.Shard(0), sw.Replicate()),
            (dt.distribute_tensor, dt.Shard(0), dt.Replicate()),
        ]
    ]


def timer(op, rounds):
    """Each call times the next round's operands, and gives the CPU seconds of one op."""
    rounds = iter(rounds)

    def time_round():
        batch = next(rounds)
        start = time.thread_time()
        for a, b, w in batch:
            op(a, b, w)
        return (time.thread_time() - start) / len(batch)

    return time_round


def check_alike(op, ours, theirs):
    torch.testing.assert_close(op(*ours).full_tensor(), op(*theirs).full_tensor(), rtol=0, atol=0)


def measure():
    mesh = init_device_mesh("cpu", (2,))
    # A shape that neither side has seen is a miss for both.
    heights = itertools.count(10, 2)
    unseen = [[operands(mesh, next(heights)) for _ in range(MISSES_A_ROUND)] for _ in range(ROUNDS)]
    ours, theirs = operands(mesh, 8)
    hits, misses = {}, {}
    for name, op in OPS.items():
        check_alike(op, ours, theirs)
        hits[name] = interleave(
            *(timer(op, itertools.repeat([side] * HITS_A_ROUND)) for side in (ours, theirs)), ROUNDS
        )
        misses[name] = interleave(
            *(timer(op, [[pair[side] for pair in batch] for batch in unseen]) for side in (0, 1)),
            ROUNDS,
        )
        check_alike(op, *unseen[-1][-1])
    return hits, misses


def rows() -> Iterator[Row]:
    (hits, misses), _ = rankwise.run(measure, ranks=2)
    for name, times in hits.items():
        yield Row(f"Tensor op, cache hit: {name}", "DTensor", 1.2, *times)
    for name, times in misses.items():
        yield Row(f"Tensor op, cache miss: {name}", "DTensor", 0.2, *times)


if __name__ == "__main__":
    show(rows())
