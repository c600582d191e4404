"""The hooks that show each call, and each new group, to the running rank's observer."""

import functools
import threading
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise.dispatch import calls, groups, own, waits
from rankwise.dispatch.hooks import Stage
from rankwise.rank import bare_groups, context, frames, nccl_calls, torch_internals
from rankwise.rank.groups import Followed, Groups
from rankwise.verdict.operation import UNOBSERVED, Operation
from rankwise.verdict.signature import Group

_DEFAULT_MILLISECONDS = dist.default_pg_timeout.total_seconds() * 1000


@functools.cache
def install() -> None:
    """Report the calls of whichever rank is running, from now on and in forks of this process."""
    if torch.version.cuda or torch.cuda.is_initialized():
        nccl_calls.install()
    calls.add_hook(Stage.REPORT, report_call)
    groups.add_hook(Stage.REPORT, report_group)
    bare_groups.install()
    for owner, name in torch_internals.timeout_setters():
        waits.add_hook(owner, name, Stage.REPORT, _follow_timeout)


def follow_groups() -> list[str]:
    """Return a list that gets the name of each later group, as it is made."""
    names: list[str] = []

    def note(proceed: groups.Proceed, request: groups.GroupRequest) -> groups.Made:
        names.append(request.name)
        return proceed(request)

    groups.add_hook(Stage.BEFORE, note)
    return names


def report_call(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    """Report a call before it starts, since a mismatch may abort the process."""
    rank = context.running
    if rank is None:
        return proceed(call)
    operation = call.operation
    if operation.op == "unknown":
        _warn_of_unknown(call)
        return proceed(call)
    asker = own.asker.get()
    if asker is not None:
        operation = Operation(asker)
    observer = rank.observer
    thread = threading.get_ident()
    observer.launching.add(thread)
    try:
        followed = observer.groups.find(call.group)
        if followed is not None:
            milliseconds = call.argument("timeout", -1)
            # Given none, `monitored_barrier` passes torch's default.
            timed = milliseconds < _DEFAULT_MILLISECONDS if milliseconds > 0 else followed.timed
            call.ticket = observer.enter(
                followed.group, operation, call.caller, call.stream, timed, call.queue
            )
        return proceed(call)
    except BaseException:
        # A monitored barrier waits inside the call, so one that raises did take place.
        if call.ticket != UNOBSERVED and operation.op == "monitored_barrier":
            observer.claimed(call.ticket)
        elif call.ticket != UNOBSERVED:
            observer.withdraw(call.ticket)
        raise
    finally:
        observer.launching.discard(thread)


def report_group(proceed: groups.Proceed, request: groups.GroupRequest) -> groups.Made:
    """Report the making of a group as a call: on every backend, its members wait for each other."""
    if context.running is None:
        return proceed(request)
    observer = context.running.observer
    known = observer.groups
    group = _name(known, request)
    followed = (
        None if group is None else Followed.with_timeout(group, request.options.get("timeout"))
    )
    # Which ranks make a smaller world is known only once each of them has said its number there.
    if followed is None or (followed.group.default and not known.spans_all_ranks(followed.group)):
        return _make(proceed, request, known, followed)
    ticket = observer.enter(followed.group, Operation("new_group"), timed=followed.timed)
    try:
        with observer.waiting(ticket):
            return _make(proceed, request, known, followed)
    except BaseException:
        observer.withdraw(ticket)
        raise


def _follow_timeout(proceed: waits.Method, carrier: object, timeout: timedelta) -> None:
    proceed(carrier, timeout)
    if context.running is not None and isinstance(timeout, timedelta):
        context.running.observer.groups.note_timeout(carrier, timeout)


def _name(known: Groups, request: groups.GroupRequest) -> Group | None:
    real = "fake" not in str(request.backend)  # torch's fake backend talks to nobody
    if not request.members:
        return known.name_world(request.name, request.rank, request.size, real)
    return known.name_group(request.name, request.members) if real else None


def _make(
    proceed: groups.Proceed, request: groups.GroupRequest, known: Groups, followed: Followed | None
) -> groups.Made:
    try:
        process_group, store = proceed(request)
    except BaseException:
        if followed and followed.group.default:
            known.forget_world(request.size)
        raise
    if isinstance(process_group, dist.ProcessGroup):  # else the rank is no member
        known.note(process_group, followed)
    return process_group, store


def _warn_of_unknown(call: calls.Call) -> None:
    (file, line, _), _ = frames.find_site(call.caller)
    message = (
        f"rankwise does not know {call.name} of torch {torch.__version__}, so it cannot find a "
        "mismatch or a deadlock in this call. Use a newer rankwise."
    )
    warnings.warn_explicit(message, RuntimeWarning, file, line)
