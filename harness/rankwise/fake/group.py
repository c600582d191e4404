"""The process group of thread ranks.

Its calls take torch's own route to the `c10d` operators, where this module's hooks catch them. So
Python, DDP's reducer and functional collectives are served alike, and dispatch modes such as
CommDebugMode see what they see on gloo.
"""

from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise.dispatch import calls
from rankwise.dispatch.hooks import Stage
from rankwise.fake import internals
from rankwise.fake.endpoint import Batch, Endpoint, ThreadWork
from rankwise.support import Unsupported

BACKEND = "threads"


class ThreadGroup(dist.ProcessGroup):
    """A process group whose members are thread ranks."""

    def __init__(self, endpoint: Endpoint, store: dist.Store) -> None:
        super().__init__(endpoint.rank, endpoint.size)  # type: ignore[call-arg]
        self._endpoint = endpoint
        self._store = store
        self._arguments: Iterable[object] = ()  # of the method that is making a call
        # C++ holds only its own half of a work, whose wait would never end without ours.
        self._lent: list[ThreadWork] = []
        self._batch: Batch | None = None
        internals.attach_placeholder_backend(self, endpoint.rank, endpoint.size)

    def getBackendName(self) -> str:
        return BACKEND

    def get_group_store(self) -> dist.Store:
        return self._store

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = Batch()

    def _end_coalescing(self, device: torch.device) -> Batch:
        batch = self._batch or Batch()
        self._batch = None
        return batch

    def _carry(self, call: calls.Call) -> ThreadWork | None:
        operation = call.operation
        timeout = timedelta(milliseconds=call.argument("timeout", 0))
        if operation.op == "monitored_barrier":
            wait_all_ranks = call.argument("wait_all_ranks", False)
            self._endpoint.monitored_barrier(call.ticket, timeout, wait_all_ranks)
            return None
        root_tensor = call.argument("root_tensor", 0)
        if root_tensor:  # results are computed as if it were the first
            others = list(operation.inputs)
            first = others.pop(root_tensor)
            operation = operation._replace(inputs=[first, *others])
        factor = _factor(self._arguments) if operation.reduce_op == "PREMUL_SUM" else None
        self._arguments = ()
        work = self._endpoint.post(operation, call.ticket, internals.seconds(timeout), factor)
        self._lent = [lent for lent in self._lent if not lent.finished]
        self._lent.append(work)
        if self._batch is not None:
            self._batch.works.append(work)
        return work


def _factor(arguments: Iterable[object]) -> float | torch.Tensor:
    for argument in arguments:
        reduce_op = getattr(argument, "reduceOp", argument)
        if isinstance(reduce_op, dist.ReduceOp):
            return internals.premultiplier(reduce_op)
    raise RuntimeError("Cannot use ReduceOp.PREMUL_SUM without its factor.")


def _override(name: str) -> Callable[..., object]:
    """Make a method that only calls torch's.

    Its caller, in Python or in C++, gets a reference that keeps the whole work alive. It also
    sees the options, of which the operator loses the factor of a PREMUL_SUM.
    """
    inherited = getattr(dist.ProcessGroup, name)

    def method(self: ThreadGroup, *args: object, **kwargs: object) -> object:
        self._arguments = (*args, *kwargs.values())
        try:
            work = inherited(self, *args, **kwargs)
        finally:
            self._arguments = ()
        if self._lent and self._lent[-1] is work and not internals.tracks_inflight():
            self._lent.pop()
        return work

    # By the name of the calling frame, pybind11 tells a call to the base class from a new call.
    method.__code__ = method.__code__.replace(co_name=name)
    return internals.untraced(method)


for _name in internals.GROUP_METHODS:
    setattr(ThreadGroup, _name, _override(_name))


def install() -> None:
    """Carry the calls that are made on thread groups. Other groups' calls go on to torch."""
    calls.add_hook(Stage.CHECK, _admit)
    calls.add_hook(Stage.SIMULATE, _carry)


def _admit(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    if isinstance(call.group, ThreadGroup):
        if call.operation.op == "unknown":
            raise Unsupported(
                f"rankwise cannot simulate {call.name} of torch {torch.__version__} on threads. "
                'Use a newer rankwise, or @pytest.mark.ranks(backend="gloo").'
            )
        call.group._endpoint.admit(call.operation)
    return proceed(call)


def _carry(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    if isinstance(call.group, ThreadGroup):
        return call.group._carry(call)
    return proceed(call)
