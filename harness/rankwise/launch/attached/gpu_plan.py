"""Which GPU each launched process's rank gets, and who leases it."""

from collections.abc import Mapping, Sequence

from rankwise.devices.gpus import Gpu
from rankwise.launch.attached.seat import Seat
from rankwise.launch.launcher import TooFewGpus
from rankwise.rank.messages import Layout


def choose_gpus(layout: Layout, visible: Mapping[Seat, Sequence[Gpu]]) -> dict[Seat, Gpu]:
    """By `LOCAL_RANK`. It wraps around, except on NCCL, where no two ranks may share a GPU."""
    exclusive = layout.backend.needs_own_gpus
    chosen: dict[Seat, Gpu] = {}
    owners: dict[str, Seat] = {}
    for seat, gpus in visible.items():
        if len(gpus) <= (seat.local_rank if exclusive else 0):
            needed = seat.local_size if exclusive else 1
            raise TooFewGpus(
                f"needs {needed} GPU{'s' * (needed > 1)} on {seat.machine} for {layout.backend} on "
                f"{layout.device}, and rank {seat.rank} can see {len(gpus)}"
            )
        gpu = chosen[seat] = gpus[seat.local_rank % len(gpus)]
        if (owner := owners.setdefault(gpu.name, seat)) != seat and exclusive:
            raise TooFewGpus(
                f"needs a GPU for each nccl rank, and LOCAL_RANK gives ranks {owner.rank} and "
                f"{seat.rank} the same one on {seat.machine}"
            )
    return chosen


def leases_for(chosen: Mapping[Seat, Gpu]) -> list[tuple[int, tuple[Gpu, ...]]]:
    """For each machine, the rank that leases for it, and the GPUs.

    No two runs can then wait for each other: a machine's GPUs are taken all at once, and every
    job takes its machines in the same order.
    """
    machines: dict[str, tuple[int, dict[str, Gpu]]] = {}
    for seat, gpu in chosen.items():
        machines.setdefault(seat.machine, (seat.rank, {}))[1].setdefault(gpu.name, gpu)
    return [(rank, tuple(gpus.values())) for _, (rank, gpus) in sorted(machines.items())]
