"""A transformer's training step and its memory, beside torch's FSDP1 and FSDP2."""

import copy
import functools
import gc
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import rankwise
import shardwise as sw
from benchmarks.table import Row, show

ROUNDS = 12
BATCH, LENGTH = 4, 32
LARGE, SMALL = (384, 5, 1500), (32, 3, 200)  # width, layers and vocabulary: 10M and 50k parameters
LINE, SQUARE = (2,), (2, 2)  # meshes

Shape = tuple[int, ...]
Wrap = Callable[[nn.Module], nn.Module]
Seconds = dict[str, list[float]]  # of a step, for each side and round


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


def wrappers(mesh_shape: Shape, device: str = "cpu") -> dict[str, Wrap]:
    """Each shards fully, with its defaults otherwise. Only two of them take a 2-D mesh."""
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh(device, mesh_shape, mesh_dim_names=names)
    sides: dict[str, Wrap] = {
        "mesh": functools.partial(sw.shard_module, mesh=mesh),
        "FSDP2": functools.partial(fully_shard, mesh=mesh),
    }
    if len(mesh_shape) == 1:
        sides["plain"] = sw.shard_module
        sides["FSDP1"] = functools.partial(FullyShardedDataParallel, device_id=torch.device(device))
    return sides


def sharded(model: Transformer, wrap: Wrap) -> nn.Module:
    model.blocks = nn.Sequential(*map(wrap, model.blocks))
    return wrap(model)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> torch.Tensor:
    loss = model(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def with_empty_collectives(model: Transformer) -> Transformer:
    """The floor: unsharded, making as many collectives as full sharding, each of two numbers."""
    units, ranks = len(model.blocks) + 1, dist.get_world_size()

    def communicate(*_: object) -> None:
        for _ in range(3 * units - 1):  # the outermost unit is gathered once
            dist.all_to_all_single(torch.empty(ranks), torch.ones(ranks))

    model.register_forward_hook(communicate)
    return model


def measure(shape: Shape, mesh_shape: Shape) -> Seconds:
    """The sides take turns to go first, and must have the same losses."""
    steps = 1 if shape == LARGE else 10
    torch.manual_seed(0)
    plain = Transformer(*shape)
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(shape[2], (BATCH, LENGTH))
    models = {name: sharded(copy.deepcopy(plain), w) for name, w in wrappers(mesh_shape).items()}
    if shape == SMALL:  # at 10M, the floor's optimiser has twice the work of a shard's
        models["floor"] = with_empty_collectives(plain)
    sides = [(name, m, torch.optim.AdamW(m.parameters(), lr=1e-4)) for name, m in models.items()]

    seconds: Seconds = {name: [] for name in models}
    for round_ in range(1 + ROUNDS):
        losses = []
        for turn in range(len(sides)):
            name, model, optimizer = sides[(round_ + turn) % len(sides)]
            dist.barrier()
            start = time.perf_counter()
            for _ in range(steps):
                loss = step(model, optimizer, tokens)
            dist.barrier()
            seconds[name].append((time.perf_counter() - start) / steps)
            if name != "floor":
                losses.append(loss)
        torch.testing.assert_close(losses, losses[:1] * len(losses))
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms up


def run_rank(rank: int, folder: Path, mesh_shape: Shape, shapes: list[Shape]) -> None:
    torch.set_num_threads(1)
    ranks = math.prod(mesh_shape)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    results = [measure(shape, mesh_shape) for shape in shapes]
    if rank == 0:
        torch.save(results, folder / "results")
    dist.destroy_process_group()


def timed(mesh_shape: Shape, *shapes: Shape) -> list[Seconds]:
    # Not under rankwise, whose watch on collectives would be timed too.
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), mesh_shape, shapes
        torch.multiprocessing.spawn(run_rank, arguments, nprocs=math.prod(mesh_shape))
        return torch.load(Path(folder) / "results")


def peaks(mesh_shape: Shape) -> dict[str, int]:
    """This rank's most device bytes: in each side's second step, and to build a model on 'meta'."""
    sides, found = wrappers(mesh_shape, "sim"), {}
    tokens = torch.randint(LARGE[2], (BATCH, LENGTH)).to("sim")
    for name in ("mesh", "FSDP2"):
        before = rankwise.device_memory().current
        model = sharded(Transformer(*LARGE), sides[name])
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)
        for _ in range(2):
            rankwise.device_memory(reset_peak=True)
            step(model, optimizer, tokens)
        found[name] = rankwise.device_memory().peak - before
        del model, optimizer
        gc.collect()

    before = rankwise.device_memory(reset_peak=True).current
    with torch.device("meta"):
        model = Transformer(*LARGE)
    sizes = [parameter.nbytes for parameter in model.parameters()]
    for parameter in sharded(model, sides["mesh"]).to_empty(device="sim").parameters():
        nn.init.normal_(parameter)
    found["meta"] = rankwise.device_memory().peak - before
    found["share and one"] = sum(sizes) // mesh_shape[-1] + max(sizes)
    return found


def time_rows() -> Iterator[Row]:
    large, small = timed(LINE, LARGE, SMALL)
    (hybrid,) = timed(SQUARE, LARGE)
    for ranks, seconds in (("2 ranks", large), ("2 x 2 ranks", hybrid)):
        work = f"Transformer step, 10M parameters, `mesh=` of {ranks}"
        yield Row(work, "FSDP2", 0.9, seconds["mesh"], seconds["FSDP2"])
    for label, target, seconds in (("10M", 0.9, large), ("50k", 0.7, small)):
        peer = min(("FSDP1", "FSDP2"), key=lambda name: statistics.median(seconds[name]))
        work = f"Transformer step, {label} parameters, 2 ranks"
        yield Row(work, f"{peer}, the faster FSDP", target, seconds["plain"], seconds[peer])
    work = "Its floor: unsharded, with as many empty collectives"
    yield Row(work, peer, None, small["floor"], small[peer])


def memory_rows() -> Iterator[Row]:
    """Bytes on `sim` are exact. Each row lists the ranks, where one of time lists the rounds."""
    for ranks, mesh_shape in (("2 ranks", LINE), ("2 x 2 ranks", SQUARE)):
        found = rankwise.run(
            peaks, mesh_shape, ranks=math.prod(mesh_shape), device="sim", timeout=600
        )
        for work, peer, ours, theirs in (
            ("Peak of the 10M step", "FSDP2", "mesh", "FSDP2"),
            ("Peak to build it on `meta`", "A share and one parameter", "meta", "share and one"),
        ):
            sides = ([each[side] for each in found] for side in (ours, theirs))
            yield Row(f"{work}, `mesh=` of {ranks}", peer, 1.0, *sides, amount=megabytes)


def megabytes(count: float) -> str:
    return f"{count / 1e6:.3g} MB"


def rows() -> Iterator[Row]:
    yield from time_rows()
    yield from memory_rows()


if __name__ == "__main__":
    show(rows())
