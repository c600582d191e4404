"""Starts a test with nothing under way on the GPUs, and ends it so: work may still fail or hang."""

from collections.abc import Sequence

import torch

from rankwise.devices import gpus
from rankwise.rank import frames, nccl_calls
from rankwise.rank.observer import Observer
from rankwise.verdict.events import SourceLine


def begin_test() -> None:
    """Call it while no rank of this process is in a test."""
    if gpus.are_virtual():
        from rankwise.rank import virtual_gpus

        virtual_gpus.begin_test()


def waiting_kernel(thread: int, steps: Sequence[frames.Step]) -> SourceLine | None:
    """The line at which a thread waits for a kernel's arguments, as only virtual GPUs make it."""
    if not (steps and gpus.are_virtual()):
        return None
    from rankwise.devices import virtual

    if not virtual.waits_early(thread):
        return None
    users = [step for step in steps if frames.origin(step[0].co_filename) is frames.Origin.USER]
    code, _, line = (users or steps)[0]
    return frames.line_at((code.co_filename, line or 0, code.co_name))


def finish(observer: Observer) -> None:
    if not torch.cuda.is_initialized():
        return
    # Synchronising any other GPU would make a context on it.
    used = {gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(gpu)}
    with nccl_calls.synchronizing(observer):
        for gpu in sorted({torch.cuda.current_device(), *used}):
            torch.cuda.synchronize(gpu)
