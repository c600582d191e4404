"""Gives a rank its device, group and seeds."""

import os
import random

import numpy
import torch
import torch.distributed as dist

from rankwise.devices import gpus
from rankwise.rank.environment import draw_seed
from rankwise.rank.messages import Placement
from rankwise.rank.stdio import stdout_muted
from rankwise.rank.store import NEVER
from rankwise.support import relying_on


def choose_device(placement: Placement, rank: int) -> torch.device:
    if placement.layout.device == "sim":
        with relying_on("torch", "the sim device"):
            from rankwise.devices import sim
        if gpus.are_virtual():
            from rankwise.devices import virtual

            virtual.give_way_to_sim()
        return sim.register()
    if placement.layout.device == "cuda":
        return torch.device("cuda", gpu_of(placement, rank))
    return torch.device("cpu")


def gpu_of(placement: Placement, rank: int) -> int:
    # Pretend machines share the real GPUs, but each has its own virtual ones.
    place = placement.node_of(rank).local_rank if placement.layout.virtual_gpus else rank
    return placement.gpus[place % len(placement.gpus)]


def enter_thread(placement: Placement, rank: int) -> None:
    """Make the settings that torch keeps for each thread."""
    if os.environ["OMP_NUM_THREADS"] == "1":  # a forked rank's torch was loaded before it was set
        torch.set_num_threads(1)
    if placement.gpus or placement.layout.device == "sim":
        # Else backward moves to a thread of torch's own, where its calls have no line or stack.
        torch.autograd.set_multithreading_enabled(False)


def enter_device(placement: Placement, rank: int) -> None:
    """Each test starts on the rank's own GPU. With no group, it picks one, as under torchrun."""
    # Sim hides virtual GPUs, though the backend may have asked for them.
    if placement.gpus and placement.layout.init and torch.cuda.device_count():
        for gpu in placement.gpus:
            # The last test of a reused rank may have left another stream current.
            if torch.cuda.current_stream(gpu) != torch.cuda.default_stream(gpu):
                torch.cuda.set_stream(torch.cuda.default_stream(gpu))
        torch.cuda.set_device(gpu_of(placement, rank))


def join_group(placement: Placement, rank: int, store: dist.Store) -> None:
    size = placement.layout.size
    carriers = placement.layout.backend.torch_name
    if ":" in carriers and placement.layout.device == "sim":
        carriers += ",sim:gloo"
    # No `device_id`: NCCL would then need every rank for each new group, and have one queue.
    with stdout_muted():  # gloo, up to torch 2.10, announces its peers in the test's output
        dist.init_process_group(carriers, store=store, rank=rank, world_size=size, timeout=NEVER)


def seed_rank(seed: int, rank: int, device: torch.device) -> None:
    value = draw_seed(seed, rank)
    random.seed(value)
    numpy.random.seed(value)
    if device.type == "cpu" and torch.version.cuda is None:
        torch.default_generator.manual_seed(value)  # torch.manual_seed also formats a stack: 2 ms
    else:
        torch.manual_seed(value)
