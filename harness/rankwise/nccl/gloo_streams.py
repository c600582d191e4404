"""Shows virtual GPUs what gloo and thread groups do to tensors, so that their races are found.

Gloo copies a cuda tensor on a stream of its own for each call, so calls have no order among
themselves. A call counts as under way until the host has learnt that it is over.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from rankwise.devices import virtual
from rankwise.dispatch import calls, waits
from rankwise.dispatch.hooks import Stage
from rankwise.fake.endpoint import ThreadWork
from rankwise.fake.internals import raw_tensor_access
from rankwise.nccl import internals
from rankwise.nccl.checks import Tensors
from rankwise.nccl.routes import reads_and_writes

__tracebackhide__ = True

_STREAMS = 32  # as many as gloo takes turns with, on each device

_Lane = tuple[int, torch.device, int]  # the calling thread, and one of a device's streams


@dataclass(eq=False)
class _Flight:
    """A call on cuda tensors that is under way."""

    lane: _Lane
    group: dist.ProcessGroup
    work: dist.Work | None
    storages: set[int]  # by address
    event: torch.Event

    def end(self) -> None:
        self.event.synchronize()
        if _flights.get(self.lane) is self:
            _flights.pop(self.lane, None)


_flights: dict[_Lane, _Flight] = {}  # oldest first


def install() -> None:
    calls.add_hook(Stage.FOLLOW, _follow)
    # C++ may be the one to wait for a future, unseen.
    for name in ("wait", "get_future"):
        waits.add_hook(dist.Work, name, Stage.LOWER, _end_first)
    waits.add_hook(dist.Work, "is_completed", Stage.LOWER, _end_if_completed)
    waits.add_hook(dist.Work, "block_current_stream", Stage.LOWER, _block_the_host)
    waits.add_tensor_hook(Stage.LOWER, _end_by_tensors)


def _follow(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    work = proceed(call)
    if call.operation.op == "barrier":  # Gloo's waits for the group's earlier calls.
        _end_if(lambda flight: flight.group is call.group)
        return work
    reads, writes = reads_and_writes(call.operation, call.group.rank())
    if not call.is_on_cuda:
        _note_on_host(writes)
    elif isinstance(work, ThreadWork):
        flight = _launch(call, None, reads, writes)
        work.part.before_delivery = flight.end if flight else None
    elif internals.is_gloo_on_cuda(call.group):
        flight = _launch(call, work, reads, writes)
        if flight and not _gives_its_work_to_python(call):
            flight.end()
    return work


def _gives_its_work_to_python(call: calls.Call) -> bool:
    """Any caller but torch's own functions may be calling C++, whose waits cannot be seen."""
    return call.caller is not None and call.caller.f_globals is vars(dist.distributed_c10d)


def _note_on_host(written: Tensors) -> None:
    """They may be pinned. Copying a tensor to itself counts as a write, and moves nothing."""
    with raw_tensor_access():
        for tensor in written:
            if tensor.is_cpu and tensor.layout == torch.strided:
                tensor.copy_(tensor)


def _launch(
    call: calls.Call, work: dist.Work | None, reads: Tensors, writes: Tensors
) -> _Flight | None:
    dense = [each for each in (*writes, *reads) if each.is_cuda and each.layout == torch.strided]
    if not dense:
        return None
    device = dense[0].device
    reads, writes = ([each for each in some if each.device == device] for some in (reads, writes))
    lane = _free_lane(device)
    stream = _stream(*lane[1:])
    stream.wait_stream(torch.cuda.current_stream(device))
    virtual.enqueue(call.operation.op, stream, reads=reads, writes=writes).end()
    with raw_tensor_access():
        for tensor in (*reads, *writes):
            tensor.record_stream(stream)
    flight = _flights[lane] = _Flight(
        lane, call.group, work, _storages_of(dense), stream.record_event()
    )
    return flight


def _free_lane(device: torch.device) -> _Lane:
    """If all are taken, the oldest call counts as over."""
    thread = threading.get_ident()
    taken = [each for each in list(_flights.values()) if each.lane[:2] == (thread, device)]
    if len(taken) == _STREAMS:
        taken.pop(0).end()
    index = min(set(range(_STREAMS)).difference(each.lane[2] for each in taken))
    return thread, device, index


@functools.cache
def _stream(device: torch.device, index: int) -> torch.cuda.Stream:
    return virtual.private_stream(device, "the group's stream")


def _storages_of(tensors: Tensors) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors if each.layout == torch.strided}


def _end_if(condition: Callable[[_Flight], bool]) -> None:
    for flight in filter(condition, list(_flights.values())):
        flight.end()


def _end_first(proceed: waits.Method, work: dist.Work, *args: object, **kwargs: object) -> object:
    _end_if(lambda flight: flight.work is work)
    return proceed(work, *args, **kwargs)


def _end_if_completed(proceed: Callable[[dist.Work], bool], work: dist.Work) -> bool:
    completed = proceed(work)
    if completed:
        _end_if(lambda flight: flight.work is work)
    return completed


def _block_the_host(proceed: waits.Method, work: dist.Work) -> None:
    """Torch would launch a CUDA kernel that spins. NCCL's works are answered before this."""
    work.wait()


def _end_by_tensors(
    proceed: waits.WaitForTensors, tensors: Sequence[torch.Tensor], wait: Callable[[], object]
) -> object:
    """Torch lets a work be registered under its tensor, and then waits for it in C++."""
    if _flights:
        storages = _storages_of(tensors)
        _end_if(lambda flight: flight.work is not None and bool(flight.storages & storages))
    return proceed(tensors, wait)
