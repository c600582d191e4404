"""Gives a process virtual GPUs and their NCCL, and tells the running rank's observer of them."""

import multiprocessing.spawn
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from rankwise.devices import account, virtual
from rankwise.patching import patch
from rankwise.rank import context, frames
from rankwise.support import relying_on
from rankwise.verdict.events import Raced
from rankwise.verdict.race import Race

if TYPE_CHECKING:
    from rankwise.fake import RankState, ThreadWorld


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def install(count: int, announce: Callable[[str], object] = _to_stderr) -> None:
    """They stay for the life of the process. Its forks and multiprocessing's children get them."""
    if virtual.installed() == count:
        return
    virtual.install(count, is_users=_is_users, announce=announce)
    with relying_on("torch", "NCCL on virtual GPUs"):
        from rankwise import nccl

        nccl.install(_waiting)
    _pass_on_to_new_interpreters(count)


def use_threads(world: "ThreadWorld") -> None:
    """Have a group that is NCCL's alone follow its rules among thread ranks too."""
    from rankwise import nccl

    nccl.use_threads(world.scheduler)
    world.leave_to_torch("nccl", "cuda:nccl", "undefined")


def rank_state() -> "RankState":
    """What each thread rank has its own of."""
    account.count_cuda_by_rank()
    return virtual.RankContexts()


def begin_test() -> None:
    if torch.cuda.is_initialized():  # it is not, on sim
        virtual.reset()
        report_races()


def report_races() -> None:
    virtual.report_races(_report)


def _is_users(file: str) -> bool:
    return frames.origin(file) is frames.Origin.USER


def _waiting(tickets: Sequence[int], timed: bool) -> AbstractContextManager[object]:
    if context.running is None:
        return nullcontext()
    return context.running.observer.waiting_on_device(tickets, timed)


def _report(race: Race) -> None:
    if context.running is not None:
        earlier, now = (
            each.place and frames.line_at(each.place) for each in (race.earlier, race.now)
        )
        context.running.observer.tell(Raced(race, earlier, now))


class _Installing:
    """Unpickling it installs virtual GPUs."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self._count,)


def _pass_on_to_new_interpreters(count: int) -> None:
    describe_parent = multiprocessing.spawn.get_preparation_data

    def describe_with_gpus(name: str) -> dict[str, Any]:
        return {**describe_parent(name), "rankwise_virtual_gpus": _Installing(count)}

    reason = "a child unpickles this before it imports the user's modules"
    patch(multiprocessing.spawn, "get_preparation_data", describe_with_gpus, reason=reason)
