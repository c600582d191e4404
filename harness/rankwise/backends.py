"""The ways to run ranks, and what differs between them. Adding a backend is one entry here."""

from dataclasses import dataclass
from datetime import timedelta
from enum import Enum

# A group's short timeout is there to be hit. A longer one is a safety net, and waiting for it would
# only turn a deadlock that can be explained into an error that cannot.
LONGEST_SHORT_TIMEOUT = timedelta(seconds=10)


class Pairing(Enum):
    """How a receive finds its send, among those of one sender."""

    BY_TAG = "by tag"
    IN_ORDER = "in order"  # tags are ignored


class Blocks(Enum):
    """What waiting for a call holds up."""

    THREAD = "the calling thread"
    STREAM = "the current CUDA stream"  # the thread runs on


@dataclass(frozen=True)
class Transport:
    """The rules of the library that carries a call."""

    name: str
    pairing: Pairing
    wait_blocks: Blocks


GLOO_TRANSPORT = Transport("gloo", Pairing.BY_TAG, Blocks.THREAD)
NCCL_TRANSPORT = Transport("nccl", Pairing.IN_ORDER, Blocks.STREAM)


@dataclass(frozen=True)
class Backend:
    """A value of `--rank-backend`."""

    name: str
    torch_name: str  # what `init_process_group` is given
    shares_process: bool = False  # its ranks are threads of one process, which take turns
    needs_own_gpus: bool = False  # each rank has a GPU that nobody else uses
    cuda_transport: Transport = GLOO_TRANSPORT  # other tensors always follow gloo's rules

    def __str__(self) -> str:
        return self.name


GLOO = Backend("gloo", "gloo")
THREADS = Backend("threads", "threads", shares_process=True)
NCCL = Backend("nccl", "cpu:gloo,cuda:nccl", needs_own_gpus=True, cuda_transport=NCCL_TRANSPORT)

BACKENDS = {backend.name: backend for backend in (GLOO, THREADS, NCCL)}
DEFAULT_BACKEND = GLOO
