"""Decodes each collective or message, runs its hooks, and launches it.

Every c10d operator passes the dispatcher's BackendSelect key, whoever calls it: Python, DDP's
reducer, a functional collective or compiled code. A kernel there leaves the group a plain gloo or
NCCL one, and dispatch modes see what they always see. A wrapping group would break
`monitored_barrier`, and a dispatch mode would miss other threads.
"""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import methodcaller
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from rankwise.dispatch import internals
from rankwise.dispatch.hooks import Chain, Stage
from rankwise.dispatch.internals import BELOW_BACKEND_SELECT, CUDA, META, SPARSE_CUDA, Keys
from rankwise.dispatch.operators import Operator, find_operators
from rankwise.verdict.events import Queue
from rankwise.verdict.operation import UNOBSERVED, Operation


class Call(ABC):
    """One collective or message, on its way to a backend.

    A hook must not keep it: `caller` holds every local variable of the stack.
    """

    name: str  # torch's own name for it
    operation: Operation
    group: dist.ProcessGroup
    caller: FrameType | None  # the innermost Python frame; None on a thread of torch's own
    ticket = UNOBSERVED  # set when the call is reported
    stream: int | None = None  # the CUDA stream that it is queued on, if NCCL carries it
    queue = Queue.GROUP  # where NCCL queues it
    behind: Sequence[int] = ()  # the tickets that its stream waits for, if its backend can tell
    connects = False  # NCCL holds the host until the ranks that it needs have made a call too

    @property
    def is_on_cuda(self) -> bool:
        """Whether it goes to the group's backend for cuda. A barrier may, with no tensor."""
        return False

    @abstractmethod
    def argument(self, name: str, default: Any) -> Any:
        """Return an argument that `operation` leaves out, by its name in torch's schema."""

    @abstractmethod
    def launch(self) -> dist.Work | None:
        """Hand the call to torch's backend, which may give no work to wait for."""


class OperatorCall(Call):
    """A call that came through the dispatcher."""

    result: Any = None  # as torch's backend gave it
    work: dist.Work | None = None  # the one in `result`

    def __init__(
        self, operator: Operator, keys: Keys, args: Sequence[Any], caller: FrameType | None
    ) -> None:
        self.operator = operator
        self.keys = keys
        self.args = args
        self.caller = caller
        self.name = operator.name
        self.operation = operator.read(args)
        self.group = dist.ProcessGroup.unbox(args[operator.group_position])

    @property
    def is_on_cuda(self) -> bool:
        return self.keys.has(CUDA) or self.keys.has(SPARSE_CUDA)

    def argument(self, name: str, default: Any) -> Any:
        # The dispatcher leaves out the last arguments while they have their default values.
        position = self.operator.positions.get(name, len(self.args))
        return self.args[position] if position < len(self.args) else default

    def launch(self) -> dist.Work | None:
        result = self.result = self.operator.redispatch(self.keys, *self.args)
        if self.operator.returns_work:
            boxed = result[-1] if isinstance(result, tuple) else result
            self.work = None if boxed is None else dist.Work.unbox(boxed)
        return self.work

    def restated(self, keys: Keys, args: Sequence[Any]) -> "OperatorCall":
        """Return the same call with other tensors or another group, for the kernel at `keys`."""
        call = OperatorCall(self.operator, keys, args, self.caller)
        call.ticket = self.ticket
        call.stream = self.stream
        return call

    def result_with(self, work: dist.Work | None) -> Any:
        """Return what the operator returns, given the work that its hooks ended with."""
        if work is self.work and self.result is not None:
            return self.result
        boxed = internals.boxed(work) if self.operator.returns_work else None
        return (self.args[0], boxed) if self.operator.returns_tensors else boxed


Proceed = Callable[[Call], dist.Work | None]
Hook = Callable[[Proceed, Call], dist.Work | None]

_chain: Chain[[Call], dist.Work | None] = Chain(methodcaller("launch"))


def add_hook(stage: Stage, hook: Hook) -> None:
    """Pass every later call of this process through `hook`."""
    _register_kernels()
    _chain.add(stage, hook)


def run(call: Call) -> dist.Work | None:
    """Pass a call that did not come through the dispatcher through the hooks, and launch it."""
    return _chain.run(call)


@functools.cache  # which also keeps the library, whose kernels go when it does
def _register_kernels() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, operator in find_operators().items():
        library.impl(name, kernel_for(operator, _chain), "BackendSelect", with_keyset=True)
    return library


def kernel_for(operator: Operator, chain: Chain[[Call], dist.Work | None]) -> Callable[..., Any]:
    @internals.untraced
    def kernel(keys: Keys, *args: Any) -> Any:
        keys = keys & BELOW_BACKEND_SELECT
        if keys.has(META):  # tracing: nothing is communicated
            return operator.redispatch(keys, *args)
        call = OperatorCall(operator, keys, args, sys._getframe().f_back)
        return call.result_with(chain.run(call))

    return kernel
