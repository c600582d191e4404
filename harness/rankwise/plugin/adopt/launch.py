"""What a rank is told about the moment at which `setUp` asked for it."""

import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from rankwise.plugin.adopt.torch_internals import Arguments
from rankwise.plugin.tasks import RunItem

_LOOPBACK_ONLY = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class Inheritance(NamedTuple):
    """What a spawned process gets from its parent. Our template was forked too early for it."""

    environment: dict[str, str]
    directory: str
    import_path: list[str]
    start_method: str | None

    @classmethod
    def of_this_process(cls) -> "Inheritance":
        method = multiprocessing.get_start_method(allow_none=True)
        return cls(dict(os.environ), os.getcwd(), list(sys.path), method)

    def take_on(self) -> None:
        # RANK and its like go too: torch sets none, and code may take them for a sign of torchrun.
        kept = {name: os.environ[name] for name in _LOOPBACK_ONLY if name in os.environ}
        os.environ.clear()
        os.environ.update(kept | self.environment)
        os.chdir(self.directory)
        sys.path[:] = self.import_path
        multiprocessing.set_start_method(self.start_method, force=True)
        # A new interpreter would read these two from the environment as it starts.
        tempfile.tempdir = None
        dist.set_debug_level_from_env()


@dataclass(frozen=True, kw_only=True)
class RunAdopted(RunItem):
    """The task of an adopted test."""

    arguments: Arguments
    inheritance: Inheritance
    signal_file: Path  # a rank makes it to say that it expects a collective to fail
