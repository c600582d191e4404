"""Which GPU each launched process's rank gets, and who leases it."""

from collections.abc import Mapping, Sequence

from rankwise.devices.gpus import Gpu
from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.launcher import TooFewGpus
from rankwise.rank.messages import Layout


def choose_gpus(
    layout: Layout, visible: Mapping[LaunchedProcess, Sequence[Gpu]]
) -> dict[LaunchedProcess, Gpu]:
    """By `LOCAL_RANK`. It wraps around, except on NCCL, where no two ranks may share a GPU."""
    exclusive = layout.backend.needs_own_gpus
    chosen: dict[LaunchedProcess, Gpu] = {}
    owners: dict[str, LaunchedProcess] = {}
    for process, gpus in visible.items():
        enough = len(gpus) > process.local_rank if exclusive else len(gpus) > 0
        if not enough:
            several = exclusive and process.local_size > 1
            needed = f"{process.local_size} GPUs" if several else "1 GPU"
            raise TooFewGpus(
                f"needs {needed} on {process.machine} for {layout.backend} on {layout.device}, "
                f"and rank {process.rank} can see {len(gpus)}"
            )
        gpu = gpus[process.local_rank % len(gpus)]
        chosen[process] = gpu
        owner = owners.setdefault(gpu.name, process)
        if exclusive and owner != process:
            raise TooFewGpus(
                f"needs a GPU for each nccl rank, and LOCAL_RANK gives ranks {owner.rank} and "
                f"{process.rank} the same one on {process.machine}"
            )
    return chosen


def leases_for(chosen: Mapping[LaunchedProcess, Gpu]) -> list[tuple[int, tuple[Gpu, ...]]]:
    """For each machine, the rank that leases for it, and the GPUs.

    No two runs can then wait for each other: a machine's GPUs are taken all at once, and every
    job takes its machines in the same order.
    """
    first_rank: dict[str, int] = {}  # by machine
    gpus: dict[str, dict[str, Gpu]] = {}  # by machine, and then by name
    for process, gpu in chosen.items():
        first_rank.setdefault(process.machine, process.rank)
        gpus.setdefault(process.machine, {}).setdefault(gpu.name, gpu)
    return [(first_rank[machine], tuple(gpus[machine].values())) for machine in sorted(gpus)]
