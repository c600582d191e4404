"""Keeps one rank's, or one test's, use of the devices apart from another's."""

from enum import Enum, auto

import torch

from rankwise.devices.virtual import jobs, races, runtime, streams
from rankwise.devices.virtual.library import native


class _Stage(Enum):
    """Where this process stands, for a fork of it."""

    BEFORE_TESTS = auto()  # Ranks are forked from it, whatever it has done.
    IN_TEST = auto()
    BAD_FORK = auto()  # It was forked from a test that had used a GPU.


_stage = _Stage.BEFORE_TESTS


class RankContexts:
    """Gives each thread rank its own order of streams, memory statistics and `unchecked`.

    The current device and streams belong to a thread already. Generators are swapped as a real
    GPU's are.
    """

    def leave(self, rank: int) -> None:
        native.leave_rank(rank)

    def enter(self, rank: int) -> None:
        native.enter_rank(rank)


def reset() -> None:
    """Start a test afresh, while no other rank of this process is in one.

    All that went before counts as over, and the calling thread is back on the default stream of
    cuda:0. Tensors stay as they are.
    """
    global _stage
    _stage = _Stage.IN_TEST
    native.forget_history()
    jobs.forget()
    races.forget()
    streams.free_private_ids()
    runtime.settings.has_selected_a_device = False
    torch.cuda.set_sync_debug_mode("default")
    for index in range(torch.cuda.device_count()):
        torch.cuda.set_per_process_memory_fraction(1.0, index)
        torch.cuda.reset_peak_memory_stats(index)
        torch.cuda.reset_accumulated_memory_stats(index)


def after_fork() -> None:
    """As with CUDA, a fork of a test that has used a GPU can make no tensor on one."""
    global _stage
    if _stage is not _Stage.IN_TEST:
        return
    if _has_allocated():
        _stage = _Stage.BAD_FORK
        for index in range(torch.cuda.device_count()):
            native.limit_memory(index, 0)


def has_used_a_gpu() -> bool:
    """Whether the running rank has selected one or made a tensor on one, and so started CUDA."""
    has_selected = runtime.settings.has_selected_a_device or torch.cuda.current_device() != 0
    return has_selected or _has_allocated()


def _has_allocated() -> bool:
    indices = range(torch.cuda.device_count())
    return any(torch.cuda.memory_stats(index)["allocation.all.allocated"] for index in indices)


def is_bad_fork() -> bool:
    return _stage is _Stage.BAD_FORK
