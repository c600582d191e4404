"""`rankwise.inject`: the block whose points a test's faults are tried at."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any, Literal

import torch.distributed as dist

from rankwise.dispatch import calls, own
from rankwise.dispatch.hooks import Stage
from rankwise.rank import context, file_points, frames
from rankwise.rank.injector import Injector
from rankwise.verdict.injected import Block, Fault
from rankwise.verdict.text import count


def inject(
    fault: Literal["kill", "error", "delay"],
    *,
    rank: int | Iterable[int] | None = None,
    at: int | Iterable[int] | None = None,
    seconds: float = 0.2,
) -> AbstractContextManager[None]:
    """Run the test again for each rank and each point of this block, with the fault there.

    A point is the moment before a collective, a message or a change to a file, or after a file is
    opened for writing. `rank` and `at` narrow the ranks and the points, which count from 1.
    `seconds` is the length of a delay. A job that dies starts again, with `rank_attempt` 1.
    """
    __tracebackhide__ = True
    kind = _read_fault(fault)
    ranks = _read_numbers("rank", rank, least=0)
    points = _read_numbers("at", at, least=1)
    _check_seconds(seconds)
    this = context.this_rank("rankwise.inject()")
    size, injector = this.layout.size, this.injector
    if ranks and ranks[-1] >= size:
        raise ValueError(
            f"rankwise.inject() was given rank {ranks[-1]}, which is out of range: this test has "
            f"{count(size, 'rank')}. Use a rank from 0 to {size - 1}."
        )
    if injector.injection is None:
        raise RuntimeError(
            "rankwise.inject() runs a test many times, and this one can run only once. Use it in a "
            "test marked @pytest.mark.ranks, a RankTestCase, rankwise.run or a script."
        )
    if not injector.restarts:
        _install()
    site = frames.line_at(frames.find_site(None)[0])
    block = Block(injector.blocks_made, site, kind, ranks is None or this.number in ranks, points)
    injector.announce(block)
    return _inside(injector, block, float(seconds))


@contextmanager
def _inside(injector: Injector, block: Block, seconds: float) -> Iterator[None]:
    __tracebackhide__ = True
    injector.enter(block, seconds)
    try:
        yield
    except BaseException as error:
        injector.leave(error)
        raise
    injector.leave(None)


@functools.cache
def _install() -> None:
    """For the life of the process, which runs no other test after this one."""
    file_points.install()
    calls.add_hook(Stage.BEFORE, _before_call)


def _before_call(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    if context.running and own.asker.get() is None:
        op = call.operation.op
        context.running.injector.reach(f"before {call.name if op == 'unknown' else op}")
    return proceed(call)


def _read_fault(fault: object) -> Fault:
    try:
        return Fault(fault)
    except ValueError:
        raise ValueError(f'{fault!r} is not a fault. Use "kill", "error" or "delay".') from None


def _read_numbers(name: str, given: Any, least: int) -> Sequence[int] | None:
    """In rising order. A range stays one, as it may be far longer than the block."""
    if given is None:
        return None
    numbers: Sequence[int] = ()
    if isinstance(given, range):
        numbers = given if given.step > 0 else given[::-1]
    else:
        items = list(given) if isinstance(given, Iterable) else [given]
        if all(hasattr(each, "__index__") and not isinstance(each, bool) for each in items):
            numbers = sorted(map(operator.index, items))
    if not numbers or numbers[0] < least:
        raise ValueError(
            f"rankwise.inject() was given {name}={given!r}, which is out of range. "
            f"Use a whole number from {least} up, or a list or range of them."
        )
    return numbers


def _check_seconds(seconds: object) -> None:
    if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise ValueError(f"seconds={seconds!r} is not a delay. Use a number above 0.")
