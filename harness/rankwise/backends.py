"""The ways to run ranks, and what differs between them. Adding a backend is one entry here."""

from dataclasses import dataclass
from datetime import timedelta

# A group's short timeout is there to be hit. A longer one is a safety net, and waiting for it would
# only turn a deadlock that can be explained into an error that cannot.
LONGEST_SHORT_TIMEOUT = timedelta(seconds=10)


@dataclass(frozen=True)
class Backend:
    """A value of `--rank-backend`."""

    name: str
    torch_name: str  # what `init_process_group` is given
    shares_process: bool = False  # its ranks are threads of one process, which take turns
    needs_own_gpus: bool = False  # each rank has a GPU that nobody else uses

    def __str__(self) -> str:
        return self.name


GLOO = Backend("gloo", "gloo")
THREADS = Backend("threads", "threads", shares_process=True)
NCCL = Backend("nccl", "cpu:gloo,cuda:nccl", needs_own_gpus=True)
NCCL_ONLY = Backend("nccl-only", "nccl", needs_own_gpus=True)

BACKENDS = {backend.name: backend for backend in (GLOO, THREADS, NCCL, NCCL_ONLY)}
DEFAULT_BACKEND = GLOO
