"""Starts a test with nothing under way on the GPUs, and ends it so: work may still fail or hang."""

import torch

from rankwise.devices import gpus
from rankwise.rank import nccl_calls
from rankwise.rank.observer import Observer


def begin_test() -> None:
    """Call it while no rank of this process is in a test."""
    if gpus.are_virtual():
        from rankwise.rank import virtual_gpus

        virtual_gpus.begin_test()


def finish(observer: Observer) -> None:
    if not torch.cuda.is_initialized():
        return
    # Synchronising any other GPU would make a context on it.
    used = {gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(gpu)}
    with nccl_calls.synchronizing(observer):
        for gpu in sorted({torch.cuda.current_device(), *used}):
            torch.cuda.synchronize(gpu)
