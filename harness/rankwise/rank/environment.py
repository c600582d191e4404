"""What a rank finds in its environment: all that torchrun would set. Nothing here imports torch."""

import functools
import hashlib
import os
import socket

from rankwise.patching import patch
from rankwise.rank.messages import Placement

_HOSTNAME = "RANKWISE_HOSTNAME"
_LEFT_BY_LAUNCHERS = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_", _HOSTNAME)
_FIRST_LOOPBACK_ADDRESS = 0x7F000001


def torchrun_variables(placement: Placement, rank: int) -> dict[str, str]:
    layout, node = placement.layout, placement.node_of(rank)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": layout.size,
        "LOCAL_RANK": node.local_rank,
        "LOCAL_WORLD_SIZE": node.local_size,
        "GROUP_RANK": node.number,
        "GROUP_WORLD_SIZE": node.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": layout.size,
        "TORCHELASTIC_RUN_ID": f"rankwise-{placement.store[1]}" if placement.store else "rankwise",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # With True, nobody would serve the store of a test that meets at an address of its own.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    if placement.store and not layout.init:
        variables["MASTER_ADDR"], variables["MASTER_PORT"] = placement.store
    return {name: str(value) for name, value in variables.items()}


def _changes_for(placement: Placement, rank: int) -> dict[str, str | None]:
    """What this process's environment needs for that rank. None removes a variable."""
    environment = dict(placement.environment)
    for name in (*os.environ, *placement.environment):
        if name.startswith(_LEFT_BY_LAUNCHERS):
            environment[name] = None
    if environment.get("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS")) is None:
        environment["OMP_NUM_THREADS"] = "1"
    environment.update(torchrun_variables(placement, rank))
    if placement.layout.nodes > 1:
        # A loopback address in hexadecimal. Every library resolves that without a name server, and
        # it has no dot at which a program would cut it short.
        environment[_HOSTNAME] = hex(_FIRST_LOOPBACK_ADDRESS + placement.node_of(rank).number)
    if placement.layout.spawned:
        environment["PYTHONHASHSEED"] = str(draw_seed(f"hash/{placement.seed}", rank))
    return environment


def take_on(placement: Placement, rank: int) -> None:
    for name, value in _changes_for(placement, rank).items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
    pretend_hostname()


def note_restarts(restarts: int) -> None:
    """After an injected fault, as under `torchrun --max-restarts`."""
    if restarts:
        for name in ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"):
            os.environ[name] = str(restarts)


def pretend_hostname() -> None:
    """On a pretend node, have `socket.gethostname` give its name."""
    if _HOSTNAME in os.environ:
        _replace_gethostname()


def draw_seed(seed: object, rank: int) -> int:
    # Hashed, because with seed + rank, rank 1 of one seed would repeat rank 0 of the next.
    return int.from_bytes(hashlib.sha256(f"{seed}/{rank}".encode()).digest()[:4], "big")


@functools.cache
def _replace_gethostname() -> None:
    real = socket.gethostname()

    def gethostname() -> str:
        return os.environ.get(_HOSTNAME, real)  # of which each thread rank has its own

    patch(socket, "gethostname", gethostname, reason="each pretend node has a name of its own")
