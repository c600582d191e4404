"""From a fresh process to a host."""

import gc
import importlib
import os
import socket
import traceback
from collections.abc import Sequence
from typing import NoReturn

import torch

from rankwise import fake
from rankwise.devices import sim
from rankwise.rank import stdio, torch_internals
from rankwise.rank.c10d_ops import READERS
from rankwise.rank.channel import Channel
from rankwise.rank.context import Runner
from rankwise.rank.messages import Placement
from rankwise.rank.process import RankProcess
from rankwise.rank.thread_process import ThreadRanksProcess


def warm_up(runner: Runner) -> None:
    """Do once, before forking, what each rank would otherwise do for itself."""
    runner.warm_up()
    torch_internals.prepare_dynamo()
    for module in ("numpy.random", "torch.distributed.tensor"):
        importlib.import_module(module)
    for name in READERS:
        _ = getattr(torch.ops.c10d, name).default
    with torch.autograd.profiler.record_function("warm-up"):  # which imports on its first use
        pass
    sim.prepare()
    fake.prepare()
    # A collection writes to every object it visits, which would copy the whole heap in each rank.
    gc.freeze()


def become_rank_process(runner: Runner, fds: Sequence[int]) -> NoReturn:
    """Serve the supervisor: `fds` are its socket, the pipe for stacks, and the store's, if any."""
    try:
        for fd in fds:
            os.set_inheritable(fd, False)
        stdio.replace_streams()
        channel = Channel(socket.socket(fileno=fds[0]))
        placement: Placement = channel.receive()
        threads = placement.rank is None
        stdio.dump_stack_on_death(fds[1], all_threads=not threads)
        listener = socket.socket(fileno=fds[2]) if fds[2:] else None
        (ThreadRanksProcess if threads else RankProcess)(
            channel, placement, runner, listener
        ).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)
