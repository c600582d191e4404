"""A training step of sharded embeddings beside TorchRec's, on 2 gloo ranks.

A step is forward, backward and an SGD update. TorchRec runs at its fastest, with the update fused
into its backward kernel; ours makes a sparse gradient for `torch.optim.SGD`. It needs the packages
in configs/torchrec.txt.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.testing import assert_close

import rankwise
import shardwise as sw
from benchmarks.table import Row, interleave, show

SHARDINGS = ("table_wise", "row_wise", "column_wise")
ROUNDS, LEARNING_RATE = 9, 0.01


@dataclass(frozen=True)
class Size:
    tables: int
    rows: int
    dim: int
    samples: int
    ids_a_bag: int
    steps_a_round: int
    target: float

    def __str__(self) -> str:
        return (
            f"{self.tables} tables of {self.rows:,} by {self.dim}, batch {self.samples}, "
            f"{self.ids_a_bag} ids a bag"
        )


LARGE, TINY = Size(8, 100_000, 64, 512, 20, 4, 1.0), Size(2, 100, 8, 4, 2, 40, 0.5)


def four_empty_collectives(_: object) -> None:
    """The floor: sizes, ids, sums and gradients each need an all-to-all."""
    for _ in range(4):
        dist.all_to_all_single(torch.empty(2), torch.ones(2))


def kernels_alone(
    model: torch.nn.Module, optimiser: torch.optim.Optimizer, bags: int
) -> Callable[[object], None]:
    """The floor of a large step: nothing is checked, routed, sorted or packed.

    What remains is to send the sizes, ids, sums and gradients, look up each shard's ids, write its
    gradient, and add that. The model must have a gradient, whose ids are used.
    """
    work = []
    for shard in filter(torch.numel, model.parameters()):
        ids = shard.grad._indices()[0]
        starts = torch.arange(bags) * len(ids) // bags
        sources = torch.arange(len(ids)) * bags // len(ids)
        work.append((shard, ids, starts, torch.randn(bags, shard.shape[1]), sources))

    # Ranks must agree on the sizes, and each has about as many ids.
    count = torch.tensor(sum(len(ids) for _, ids, *_ in work))
    dist.all_reduce(count, dist.ReduceOp.MIN)
    # Half of each is for the other rank. A rank's own half need not travel.
    their_ids = torch.zeros(int(count) // 2, dtype=torch.int64)
    their_sums = torch.cat([rows[: bags // 2] for *_, rows, _ in work])
    payloads = []
    for sent in (torch.ones(1), their_ids, their_sums, their_sums):
        sizes = [0 if rank == dist.get_rank() else len(sent) for rank in range(2)]
        payloads.append((torch.empty_like(sent), sent, sizes, sizes))

    @torch.no_grad()
    def step(_: object) -> None:
        for arguments in payloads:
            dist.all_to_all_single(*arguments)
        for shard, ids, starts, rows, sources in work:
            torch.nn.functional.embedding_bag(ids, shard.detach(), starts, mode="sum")
            torch.index_select(rows, 0, sources, out=shard.grad._values())
        optimiser.step()

    return step


def measure(size: Size, sharding: str) -> list[Row]:
    # Imported here, so that the other benchmarks can be listed without TorchRec.
    from suites.torchrec import peer

    names = [f"t{index}" for index in range(size.tables)]
    tables = [sw.Table(name, rows=size.rows, dim=size.dim, features=[name]) for name in names]
    plan = dict.fromkeys(names, sharding)
    ours = sw.shard_embeddings(sw.EmbeddingBags(tables, device="meta"), plan)
    optimiser = torch.optim.SGD(ours.parameters(), lr=LEARNING_RATE)
    theirs = peer.sharded(tables, plan, sw.full_state_dict(ours), LEARNING_RATE)

    lengths = torch.full((size.tables * size.samples,), size.ids_a_bag)
    batches = [
        sw.JaggedBatch(names, torch.randint(size.rows, (int(lengths.sum()),)), lengths)
        for _ in range(size.steps_a_round)
    ]
    # The same for every table, as TorchRec's output has the tables in an order of its own.
    direction = torch.randn(size.samples, size.dim).repeat(1, size.tables)

    def our_step(batch: sw.JaggedBatch) -> None:
        torch.cat(list(ours(batch).values()), dim=1).backward(direction)
        optimiser.step()
        optimiser.zero_grad()

    def their_step(batch: sw.JaggedBatch) -> None:
        theirs(peer.keyed(batch)).wait().values().backward(direction)

    def timed(step) -> float:
        dist.barrier()
        start = time.perf_counter()
        for batch in batches:
            step(batch)
        dist.barrier()
        return (time.perf_counter() - start) / len(batches)

    timed(our_step), timed(their_step)  # warm-up
    times = interleave(lambda: timed(our_step), lambda: timed(their_step), ROUNDS)
    # Both have now taken the same steps from the same weights, adding up in different orders.
    expected = theirs(peer.keyed(batches[0])).wait().to_dict()
    assert_close(ours(batches[0]), expected, rtol=1e-4, atol=1e-3)
    work = f"Embedding step, {sharding.replace('_', '-')}, {size}"
    found = [Row(work, "TorchRec", size.target, *times)]
    if size == LARGE:
        torch.cat(list(ours(batches[0]).values()), dim=1).backward(direction)
        floor = kernels_alone(ours, optimiser, size.samples * dist.get_world_size())
        times = interleave(lambda: timed(floor), lambda: timed(their_step), ROUNDS)
        found.append(Row("Its floor: torch's kernels and all-to-alls", "TorchRec", None, *times))
    elif sharding == SHARDINGS[-1]:
        times = interleave(lambda: timed(four_empty_collectives), lambda: timed(their_step), ROUNDS)
        found.append(Row("Its floor: four empty all-to-alls", "TorchRec", None, *times))
    return found


def measure_all() -> list[Row]:
    warnings.filterwarnings("ignore", ".* is deprecated", FutureWarning)  # TorchRec's collectives
    return [row for size in (LARGE, TINY) for how in SHARDINGS for row in measure(size, how)]


def rows() -> Iterator[Row]:
    yield from rankwise.run(measure_all, ranks=2, check=False)[0]


if __name__ == "__main__":
    show(rows())
