"""Virtual GPUs, with their race checks, beside the same work on the CPU."""

import copy
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.memory import peak_bytes
from benchmarks.params import BATCH, LARGE, LENGTH, Transformer
from benchmarks.table import Row, interleave, show
from rankwise.devices import virtual

ROUNDS = 9
SMALL_OPS = {
    "add of 4 numbers": lambda x: x + x,
    "in-place multiply of 4 numbers": lambda x: x.mul_(1),
    "product of 2 by 2 matrices": lambda x: torch.mm(x, x),
}
# Ops that cost the CPU next to nothing, or that seed a generator, show the worst case.
WORST_OPS = {
    "zeroing 4 numbers": lambda x: x.zero_(),
    "dropout of 4 zeros": lambda x: torch.dropout(x, 0.5, True),
}


def install() -> None:
    torch.set_num_threads(1)
    virtual.install(1, is_users=lambda file: "benchmarks" in file)
    virtual.report_races(print)


def timer(work: Callable[[], object], repeats: int) -> Callable[[], float]:
    def seconds() -> float:
        start = time.process_time()
        for _ in range(repeats):
            work()
        return (time.process_time() - start) / repeats

    work()
    return seconds


def training_step(model: Transformer, tokens: torch.Tensor) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def measure() -> list[Row]:
    install()
    found = []
    for name, op in {**SMALL_OPS, **WORST_OPS}.items():
        tensors = [
            torch.full((2, 2), float(name in SMALL_OPS), device=device)
            for device in ("cuda", "cpu")
        ]
        torch.testing.assert_close(*map(op, tensors), check_device=False)
        timers = [timer(lambda op=op, x=x: op(x), 5000) for x in tensors]
        found.append(Row(f"Virtual GPU: {name}", "the CPU", 3, *interleave(*timers, ROUNDS)))
    model, tokens = Transformer(*LARGE), torch.randint(LARGE[2], (BATCH, LENGTH))
    steps = training_step(copy.deepcopy(model).cuda(), tokens.cuda()), training_step(model, tokens)
    seconds = interleave(*(timer(step, 1) for step in steps), ROUNDS)
    torch.testing.assert_close(*(step() for step in steps), check_device=False, rtol=1e-3, atol=0)
    return [*found, Row("Virtual GPU: step of the 10M transformer", "the CPU", 1.3, *seconds)]


def peak_memory(checkpoints: tuple[int, ...]) -> list[int]:
    """The process's peak memory after so many operators, during which the host never waits."""
    install()
    data, total = torch.ones(checkpoints[-1], device="cuda"), torch.zeros(4, device="cuda")
    main, peaks = torch.cuda.current_stream(), []
    for done in range(4, checkpoints[-1] + 1, 4):
        side = torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            part = data[done - 4 : done] * 2
        main.wait_stream(side)
        total.add_(part.sin().neg())
        if done in checkpoints:
            peaks.append(peak_bytes())
    return peaks


def apart(function, *arguments):
    """A process keeps its virtual GPUs for good, so they get one of their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def rows() -> Iterator[Row]:
    yield from apart(measure)


def main() -> None:
    early, late = apart(peak_memory, (100_000, 1_000_000))
    print("| Virtual GPU | Peak memory after 100,000 operators | After 1,000,000 |")
    print("|---|---|---|")
    print(f"| 32 streams, no synchronisation | {early / 1e6:.1f} MB | {late / 1e6:.1f} MB |")


if __name__ == "__main__":
    show(rows())
    print()
    main()
