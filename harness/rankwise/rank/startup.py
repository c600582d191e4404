"""Turns a fresh process into a rank process.

What needs torch's private names is imported where it is used, so that a torch that lacks one costs
only the tests that need it, and those get one plain error.
"""

import functools
import os
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from rankwise.rank import stdio, torch_internals
from rankwise.rank.channel import Channel
from rankwise.rank.context import Runner
from rankwise.rank.messages import Job, Placement, Release
from rankwise.rank.refusal import refuse_job
from rankwise.support import relying_on

if TYPE_CHECKING:
    from rankwise.rank.process import RankProcess


def become_rank_process(runner: Runner, fds: Sequence[int]) -> NoReturn:
    """Serve the supervisor: `fds` are its socket, the pipe for stacks, and the store's, if any."""
    try:
        for fd in fds:
            os.set_inheritable(fd, False)
        stdio.replace_streams()
        _wake_without_preempting()
        channel = Channel(socket.socket(fileno=fds[0]))
        placement: Placement = channel.receive()
        listener = socket.socket(fileno=fds[2]) if fds[2:] else None
        try:
            stdio.dump_stack_on_death(fds[1], all_threads=placement.rank is not None)
            process = _choose_class(placement)(channel, placement, runner, listener)
            process.set_up()
        except Exception as error:
            _refuse_jobs(channel, placement, error)
        process.serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


@functools.cache
def load_rank_process() -> "type[RankProcess]":
    with relying_on("torch", "ranks"):
        from rankwise.dispatch.operators import find_operators
        from rankwise.rank.process import RankProcess

        torch_internals.check_names()
        find_operators()
    return RankProcess


def _wake_without_preempting() -> None:
    """Have Linux let the running thread go on when one of this process wakes, as in a batch job.

    Else gloo's reader takes the core from a sender that holds their connection's lock, and spins
    on that lock. Where ranks have few cores, that doubles the time of a small collective.
    """
    with suppress(OSError):  # a sandbox may have no policies
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _choose_class(placement: Placement) -> "type[RankProcess]":
    one_rank = load_rank_process()
    if placement.rank is not None:
        return one_rank
    with relying_on("torch", "thread ranks"):
        from rankwise.rank.thread_process import ThreadRanksProcess
    return ThreadRanksProcess


def _refuse_jobs(channel: Channel, placement: Placement, error: Exception) -> NoReturn:
    def wait_for(kind: type) -> None:
        while not isinstance(channel.receive(), kind):
            pass

    with suppress(EOFError, OSError):  # the supervisor has gone
        while True:
            wait_for(Job)
            refuse_job(placement.ranks, error, channel.send, lambda: wait_for(Release))
    os._exit(1)
