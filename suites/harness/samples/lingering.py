"""Ranks that try to outlive their test. Each process leaves a file named after its id."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)
STUBBORN = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"


@pytest.fixture(autouse=True)
def family(rank):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = [
        subprocess.Popen([sys.executable, "-S", "-c", STUBBORN], start_new_session=detached)
        for detached in (False, True)
    ]
    for pid in (os.getpid(), *(child.pid for child in children)):
        Path(f"pids/{pid}").touch()
    Path(f"templates/{os.getppid()}").touch()
    dist.barrier()


def test_passes():
    assert dist.get_world_size() == 2


def test_fails(rank):
    assert rank == 0
    dist.barrier()


def test_waits_to_be_ended():
    Path("ready").write_text(str(os.getppid()))
    time.sleep(600)


def test_after():
    assert dist.get_world_size() == 2
