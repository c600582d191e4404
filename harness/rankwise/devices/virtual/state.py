"""Keeps one rank's, or one test's, use of the devices apart from another's."""

import torch

from rankwise.devices.virtual import jobs, races
from rankwise.devices.virtual.library import native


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
    native.forget_history()
    jobs.forget()
    races.forget()
    for index in range(torch.cuda.device_count()):
        torch.cuda.set_per_process_memory_fraction(1.0, index)
        torch.cuda.reset_peak_memory_stats(index)
        torch.cuda.reset_accumulated_memory_stats(index)
