"""A launched process's place in its torchrun job."""

import os
import socket
from typing import NamedTuple

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")


class NotLaunched(ValueError):
    """The environment is not one that torchrun made."""


class LaunchedProcess(NamedTuple):
    """A process that torchrun started, as its environment describes it."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    master: tuple[str, int]  # torchrun's store, which is on the machine of rank 0
    machine: str
    node_number: int = 0
    nodes: int = 1

    @property
    def one_machine(self) -> bool:
        return self.local_size == self.size

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.machine}"


def this_process() -> LaunchedProcess:
    missing = [name for name in (*_NUMBERS, "MASTER_ADDR") if not os.environ.get(name)]
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        raise NotLaunched(f"{', '.join(missing)} {verb} not set")
    for name in _NUMBERS:
        if not os.environ[name].isdecimal():
            raise NotLaunched(f"{name} is {os.environ[name]!r}, which is not a number")
    rank, size, local_rank, local_size, port = (int(os.environ[name]) for name in _NUMBERS)
    if rank >= size:
        raise NotLaunched(f"RANK is {rank}, and WORLD_SIZE only {size}")
    master = os.environ["MASTER_ADDR"].strip("[]"), port
    # Other launchers than torchrun leave these two out, and fill their machines evenly.
    node_number = _number_or("GROUP_RANK", rank // max(local_size, 1))
    nodes = _number_or("GROUP_WORLD_SIZE", size // max(local_size, 1))
    machine = socket.gethostname()
    return LaunchedProcess(rank, size, local_rank, local_size, master, machine, node_number, nodes)


def _number_or(name: str, otherwise: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else otherwise
