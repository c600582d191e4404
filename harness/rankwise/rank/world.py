"""Gives a rank its device, group and seeds."""

import os
import random

import numpy
import torch
import torch.distributed as dist

from rankwise.rank.environment import draw_seed
from rankwise.rank.messages import Placement
from rankwise.rank.store import NEVER
from rankwise.support import relying_on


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
    if os.environ["OMP_NUM_THREADS"] == "1":  # a forked rank's torch was loaded before it was set
        torch.set_num_threads(1)
    if placement.gpus and placement.layout.init:  # else the test picks its own, as under torchrun
        torch.cuda.set_device(gpu_of(placement, rank))
    if placement.layout.device == "sim":
        torch.autograd.set_multithreading_enabled(False)  # else backward moves to another thread


def join_group(placement: Placement, rank: int, store: dist.Store) -> None:
    size = placement.layout.size
    backend = placement.layout.backend
    carriers = backend.torch_name
    if ":" in carriers and placement.layout.device == "sim":
        carriers += ",sim:gloo"
    dist.init_process_group(
        carriers,
        store=store,
        rank=rank,
        world_size=size,
        timeout=NEVER,
        device_id=torch.device("cuda", gpu_of(placement, rank)) if backend.needs_own_gpus else None,
    )


def seed_rank(seed: int, rank: int, device: torch.device) -> None:
    value = draw_seed(seed, rank)
    random.seed(value)
    numpy.random.seed(value)
    if device.type == "cpu" and torch.version.cuda is None:
        torch.default_generator.manual_seed(value)  # torch.manual_seed also formats a stack: 2 ms
    else:
        torch.manual_seed(value)
