"""What `rankwise.compare` adds to the two steps that it watches, and how that grows with depth."""

import copy
import gc
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing

import rankwise
from benchmarks.memory import peak_bytes
from benchmarks.params import BATCH, LENGTH, Transformer
from benchmarks.table import Row, duration, interleave, show

RANKS, ROUNDS = 2, 5
RATE = 1e-5  # as in fine-tuning
LARGE = (384, 5, 1500)  # width, layers and vocabulary: 10M parameters
SHALLOW, DEEP = (128, 4, 200), (128, 40, 200)


class Result(NamedTuple):
    """Seconds for each round, and the bytes that comparing adds to a rank's peak."""

    compared: list[float]
    bare: list[float]
    memory: int


class Twins:
    """A distributed transformer and its reference. Either all their steps are compared, or none."""

    def __init__(self, shape: tuple[int, int, int], runtime: str, *, compared: bool) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        self.reference = Transformer(*shape)
        self.tokens = torch.randint(shape[2], (RANKS * BATCH, LENGTH))
        self.model: torch.nn.Module = copy.deepcopy(self.reference)
        if runtime == "DDP":
            self.model = torch.nn.parallel.DistributedDataParallel(self.model)
        else:
            mesh = init_device_mesh("cpu", (RANKS,))
            for unit in [*self.model.blocks, self.model]:
                fully_shard(unit, mesh=mesh)
        self.compared = compared
        self.sides = [
            (model, torch.optim.AdamW(model.parameters(), lr=RATE), tokens)
            for model, tokens in [
                (self.model, self.tokens.chunk(RANKS)[dist.get_rank()]),
                (self.reference, self.tokens),
            ]
        ]
        for _ in range(2):  # the second has the optimisers' state
            self.step()

    def step(self) -> float:
        """Seconds for a step of each."""
        dist.barrier()
        start = time.perf_counter()
        with rankwise.compare(self.model, self.reference) if self.compared else nullcontext():
            for model, optimizer, tokens in self.sides:
                model(tokens).backward()
                optimizer.step()
                optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start


def run_rank(rank: int, folder: Path, shape: tuple[int, int, int], runtime: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    warnings.filterwarnings("error", "rankwise.compare")  # what it left out would not be timed
    Twins(shape, runtime, compared=False)
    gc.collect()
    bare_peak = peak_bytes()
    compared = Twins(shape, runtime, compared=True)
    memory = peak_bytes() - bare_peak
    bare = Twins(shape, runtime, compared=False)
    times = interleave(compared.step, bare.step, ROUNDS)
    if rank == 0:
        torch.save([*times, memory], folder / "result")
    dist.destroy_process_group()


def measure(shape: tuple[int, int, int], runtime: str) -> Result:
    # Not under rankwise, whose watch on collectives would be timed too.
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder), shape, runtime), nprocs=RANKS)
        return Result(*torch.load(Path(folder) / "result"))


def rows() -> Iterator[Row]:
    for runtime in ("FSDP2", "DDP"):
        result = measure(LARGE, runtime)
        work = f"`compare` on a step, 10M parameters, {runtime}, {RANKS} ranks"
        yield Row(work, "the two bare steps", 2.0, result.compared, result.bare)


def main() -> None:
    print(
        "| Layers | Parameters | Bare steps | `compare` adds | Peak memory that it adds to a rank |"
    )
    print("|---|---|---|---|---|", flush=True)
    for shape in (SHALLOW, DEEP):
        result = measure(shape, "FSDP2")
        added = statistics.median(a - b for a, b in zip(result.compared, result.bare, strict=True))
        size = sum(parameter.numel() for parameter in Transformer(*shape).parameters())
        times = duration(statistics.median(result.bare)), duration(added)
        cells = shape[1], f"{size / 1e6:.2g}M", *times, f"{result.memory / 1e6:.0f} MB"
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    show(rows())
    print()
    main()
