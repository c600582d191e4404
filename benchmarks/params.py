"""A transformer's training step at 2 ranks, beside torch's FSDP1 and FSDP2."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import shardwise as sw
from benchmarks.table import Row, show

RANKS, ROUNDS = 2, 12
BATCH, LENGTH = 4, 32
# The label; width, layers and vocabulary; steps in a round; the target.
SIZES = [("10M", (384, 5, 1500), 1, 0.9), ("50k", (32, 3, 200), 10, 0.7)]


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
                for _ in range(layers)
            )
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.embed(tokens)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def wrappers() -> dict[str, Callable[[nn.Module], nn.Module]]:
    """Each shards fully, with its defaults otherwise."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    return {
        "ours": sw.shard_module,
        "FSDP1": lambda module: FullyShardedDataParallel(module, device_id=torch.device("cpu")),
        "FSDP2": lambda module: fully_shard(module, mesh=mesh),
    }


def with_empty_collectives(model: Transformer) -> Transformer:
    """The floor: unsharded, making as many collectives as full sharding, each of two numbers."""
    units = len(model.blocks) + 1

    def communicate(*_: object) -> None:
        for _ in range(3 * units - 1):  # the outermost unit is gathered once
            dist.all_to_all_single(torch.empty(RANKS), torch.ones(RANKS))

    model.register_forward_hook(communicate)
    return model


def measure(shape: tuple[int, int, int], steps: int) -> dict[str, list[float]]:
    """Seconds a step, for each side and round, with the sides taking turns to go first."""
    torch.manual_seed(0)
    plain = Transformer(*shape)
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(shape[2], (BATCH, LENGTH))
    sides = []
    for name, wrap in wrappers().items():
        model = copy.deepcopy(plain)
        model.blocks = nn.Sequential(*map(wrap, model.blocks))
        model = wrap(model)
        sides.append((name, model, torch.optim.AdamW(model.parameters(), lr=1e-4)))
    model = with_empty_collectives(plain)
    sides.append(("floor", model, torch.optim.AdamW(model.parameters(), lr=1e-4)))

    seconds: dict[str, list[float]] = {name: [] for name, _, _ in sides}
    for round_ in range(1 + ROUNDS):
        losses = []
        for turn in range(len(sides)):
            name, model, optimizer = sides[(round_ + turn) % len(sides)]
            dist.barrier()
            start = time.perf_counter()
            for _ in range(steps):
                loss = model(tokens)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            dist.barrier()
            seconds[name].append((time.perf_counter() - start) / steps)
            losses += [loss.detach()] * (name != "floor")
        torch.testing.assert_close(losses[1:], losses[:1] * 2)
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms up


def run_rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    results = [measure(shape, steps) for _, shape, steps, _ in SIZES]
    if rank == 0:
        torch.save(results, folder / "results")
    dist.destroy_process_group()


def rows() -> Iterator[Row]:
    # Not under rankwise, whose watch on collectives would be timed too.
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder),), nprocs=RANKS)
        results = torch.load(Path(folder) / "results")
    for (label, _, _, target), seconds in zip(SIZES, results, strict=True):
        ours, floor = seconds.pop("ours"), seconds.pop("floor")
        _, peer = min((statistics.median(times), name) for name, times in seconds.items())
        work = f"Transformer step, {label} parameters, {RANKS} ranks"
        yield Row(work, f"{peer}, the faster FSDP", target, ours, seconds[peer])
        if label == "50k":  # at 10M, the floor's optimiser has twice the work of a shard's
            work = "Its floor: unsharded, with as many empty collectives"
            yield Row(work, peer, None, floor, seconds[peer])


if __name__ == "__main__":
    show(rows())
