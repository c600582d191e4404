"""Gives a rank its environment, device, group and seeds."""

import hashlib
import os
import random
import socket
from datetime import timedelta

import numpy
import torch
import torch.distributed as dist

from rankwise.rank.messages import Placement
from rankwise.support import relying_on

# The supervisor keeps the time, and stops its clock for a debugger. Gloo's own limit would not.
_NEVER = timedelta(days=7)
_LAUNCHER_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_")


def set_environment(placement: Placement, rank: int) -> None:
    size = placement.layout.size
    for name, value in placement.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    local_rank, local_size = placement.local or (rank, size)
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(local_size))


def choose_device(placement: Placement, rank: int) -> torch.device:
    if placement.layout.device == "sim":
        with relying_on("torch", "the sim device"):
            from rankwise.devices import sim
        return sim.register()
    if placement.layout.device == "cuda":
        return torch.device("cuda", gpu_of(placement, rank))
    return torch.device("cpu")


def gpu_of(placement: Placement, rank: int) -> int:
    return placement.gpus[rank % len(placement.gpus)]


def enter_thread(placement: Placement, rank: int) -> None:
    """Make the settings that torch keeps for each thread."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    if placement.gpus:
        torch.cuda.set_device(gpu_of(placement, rank))
    if placement.layout.device == "sim":
        torch.autograd.set_multithreading_enabled(False)  # else backward moves to another thread


def join_group(placement: Placement, rank: int, listener: socket.socket | None) -> None:
    if placement.store is None:
        raise ValueError("process ranks need the address of a store")
    size = placement.layout.size
    store = dist.TCPStore(
        *placement.store,
        world_size=size,
        is_master=listener is not None,
        timeout=_NEVER,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = placement.layout.backend
    carriers = backend.torch_name
    if ":" in carriers and placement.layout.device == "sim":
        carriers += ",sim:gloo"
    dist.init_process_group(
        carriers,
        store=store,
        rank=rank,
        world_size=size,
        timeout=_NEVER,
        device_id=torch.device("cuda", gpu_of(placement, rank)) if backend.needs_own_gpus else None,
    )


def seed_rank(seed: int, rank: int, device: torch.device) -> None:
    # Hashed, because with seed + rank, rank 1 of one seed would repeat rank 0 of the next.
    value = int.from_bytes(hashlib.sha256(f"{seed}/{rank}".encode()).digest()[:4], "big")
    random.seed(value)
    numpy.random.seed(value)
    if device.type == "cpu" and torch.version.cuda is None:
        torch.default_generator.manual_seed(value)  # torch.manual_seed also formats a stack: 2 ms
    else:
        torch.manual_seed(value)
