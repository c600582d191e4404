"""The hooks that show each call, and each new group, to the running rank's observer."""

import functools
import threading
import warnings

import torch
import torch.distributed as dist

from rankwise.backends import Blocks
from rankwise.dispatch import calls, groups
from rankwise.dispatch.hooks import Stage
from rankwise.rank import context, frames
from rankwise.verdict.operation import UNOBSERVED, Operation


@functools.cache
def install() -> None:
    """Report the calls of whichever rank is running, from now on and in forks of this process."""
    calls.add_hook(Stage.REPORT, report_call)
    groups.add_hook(Stage.REPORT, report_group)


def report_call(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    """Report a call before it starts, since a mismatch may abort the process."""
    rank = context.running
    if rank is None:
        return proceed(call)
    operation = call.operation
    if operation.op == "unknown":
        _warn_of_unknown(call)
        return proceed(call)
    if rank.layout.backend.cuda_transport.wait_blocks is Blocks.STREAM and _is_on_cuda(operation):
        call.stream = current_stream()
    observer = rank.observer
    thread = threading.get_ident()
    observer.launching.add(thread)
    try:
        group = observer.group_of(call.group)
        if group is not None:
            call.ticket = observer.enter(group, operation, call.caller, call.stream)
        return proceed(call)
    except BaseException:
        # A monitored barrier waits inside the call, so one that raises did take place.
        if call.ticket != UNOBSERVED and operation.op != "monitored_barrier":
            observer.withdraw(call.ticket)
        raise
    finally:
        observer.launching.discard(thread)


def report_group(proceed: groups.Proceed, request: groups.GroupRequest) -> groups.Made:
    """Report the making of a group as a call: on every backend, its members wait for each other."""
    if context.running is None or request.backend == "fake":
        return proceed(request)
    observer = context.running.observer
    group = observer.name_group(request.name, request.rank, request.size, request.members)
    if group is None:
        return proceed(request)
    ticket = observer.enter(group, Operation("new_group"))
    try:
        with observer.waiting(ticket):
            process_group, store = proceed(request)
    except BaseException:
        observer.withdraw(ticket)
        raise
    observer.follow(process_group, group)
    return process_group, store


def current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def _is_on_cuda(operation: Operation) -> bool:
    tensors = operation.inputs or operation.outputs
    return bool(tensors) and isinstance(tensors[0], torch.Tensor) and tensors[0].is_cuda


def _warn_of_unknown(call: calls.Call) -> None:
    (file, line, _), _ = frames.find_site(call.caller)
    message = (
        f"rankwise does not know {call.name} of torch {torch.__version__}, so it cannot find a "
        "mismatch or a deadlock in this call. Use a newer rankwise."
    )
    warnings.warn_explicit(message, RuntimeWarning, file, line)
