"""The hooks that tell the observer how NCCL queues a call, and when the host blocks for one.

They know NCCL only through torch's interface, so real GPUs and virtual ones both come this way.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from rankwise.dispatch import calls, groups, waits
from rankwise.dispatch.hooks import Stage
from rankwise.rank import context, torch_internals
from rankwise.rank.observer import Observer
from rankwise.verdict.events import Queue
from rankwise.verdict.operation import UNOBSERVED, Operation, is_dropped_by_nccl
from rankwise.verdict.signature import Group

_MOST_RECENT = 1024  # calls that a synchronisation is counted as waiting for


@dataclass
class _GroupState:
    """What one rank has done with a group whose cuda calls NCCL carries."""

    connected: set[tuple[torch.device, int | None]] = field(default_factory=set)  # and the peer
    batch: list[int] | None = None  # the tickets since the start of coalescing


@dataclass
class _Issued:
    """The calls that a work stands for."""

    tickets: Sequence[int]
    blocks_host: bool = False


_states: WeakKeyDictionary[object, _GroupState | None] = WeakKeyDictionary()
_works: WeakKeyDictionary[dist.Work, _Issued] = WeakKeyDictionary()
_recent: WeakKeyDictionary[Observer, deque[int]] = WeakKeyDictionary()
# Python is handed the very Work object that a hook saw only while that object is alive.
_latest = threading.local()


@functools.cache
def install() -> None:
    """Call it before `reporting.install`, whose hook needs to know the call's queue."""
    calls.add_hook(Stage.REPORT, place_call)
    calls.add_hook(Stage.FOLLOW, follow_call)
    groups.add_hook(Stage.REPORT, _report_split_of_world)
    waits.add_hook(dist.Work, "wait", Stage.FOLLOW, wait)
    waits.add_hook(dist.Work, "block_current_stream", Stage.FOLLOW, wait)
    waits.add_hook(dist.Work, "is_completed", Stage.FOLLOW, _is_completed)
    waits.add_hook(dist.Work, "get_future", Stage.FOLLOW, _get_future)
    waits.add_hook(dist.ProcessGroup, "_start_coalescing", Stage.FOLLOW, _start_batch)
    waits.add_hook(dist.ProcessGroup, "_end_coalescing", Stage.FOLLOW, _end_batch)
    waits.add_hook(dist.ProcessGroup, "split_group", Stage.FOLLOW, _split_group)
    waits.add_hook(dist.ProcessGroup, "shutdown", Stage.FOLLOW, _shut_down)


def forget_calls(observer: Observer) -> None:
    """Tickets start again with each test."""
    _recent.pop(observer, None)
    _latest.work = None


@contextmanager
def synchronizing(observer: Observer) -> Iterator[None]:
    """Surround a wait for all that is queued on the device."""
    with _blocked_on(observer, _recent.get(observer, ())):
        yield


def current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def place_call(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    """Choose the call's queue, and report it if the group connects now."""
    state = _state_of(call.group) if call.is_on_cuda and context.running else None
    if state is None or context.running is None:
        return proceed(call)
    observer, operation = context.running.observer, call.operation
    call.stream = current_stream()
    for ticket in call.behind:
        observer.fence(ticket, call.stream)
    lazy = call.group.bound_device_id is None
    peer = operation.peer if lazy and state.batch is None else None
    if peer is not None:
        call.queue = Queue.PAIR
    elif state.batch:
        call.queue = Queue.BATCH
    if not lazy:
        return proceed(call)

    devices = {device for device, with_peer in state.connected if with_peer is None}
    device = _device_of(call, devices)
    if (device, peer) in state.connected:
        return proceed(call)
    call.connects = True
    if peer is not None:
        work = proceed(call)
    else:
        # A first collective needs every rank by itself, and makes a better report than this does.
        blameless = not (devices or state.batch is not None or is_dropped_by_nccl(operation))
        call.connects = blameless
        with _all_members_join(observer, call.group, "connect", blameless):
            work = proceed(call)
    state.connected.add((device, peer))
    return work


def follow_call(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    state = None if call.stream is None else _states.get(call.group)
    if state is None or call.stream is None or call.ticket == UNOBSERVED or not context.running:
        return proceed(call)
    observer, ticket = context.running.observer, call.ticket
    is_barrier = call.operation.op == "barrier"
    blocks = call.connects or (is_barrier and not call.argument("async_op", True))
    with _blocked_on(observer, [ticket] if blocks else []):
        work = proceed(call)
    _recent.setdefault(observer, deque(maxlen=_MOST_RECENT)).append(ticket)
    if state.batch is not None:
        state.batch.append(ticket)
    elif work is None:  # it is on the current stream
        observer.claimed(ticket)
        observer.fence(ticket, call.stream)
    elif torch_internals.keeps_work_in_cpp(call.caller):
        observer.claimed(ticket)
    else:
        _works[work] = _Issued([ticket], is_barrier)
        _latest.work = work
    return work


def wait(proceed: waits.Method, work: dist.Work, *args: object, **kwargs: object) -> object:
    issued = _take_up(work)
    if issued is None or context.running is None:
        return proceed(work, *args, **kwargs)
    observer = context.running.observer
    has_timeout = any(args) or any(kwargs.values())
    blocking = issued.tickets if has_timeout or issued.blocks_host else ()
    with observer.waiting(*blocking, timed=has_timeout):
        result = proceed(work, *args, **kwargs)
    for ticket in issued.tickets:
        observer.claimed(ticket)
        observer.fence(ticket, current_stream())
    return result


def _is_completed(proceed: Callable[[dist.Work], bool], work: dist.Work) -> bool:
    issued = _take_up(work)
    completed = proceed(work)
    if issued is not None and context.running is not None:
        observer = context.running.observer
        for ticket in issued.tickets:
            observer.polled(ticket, completed)
    return completed


def _get_future(proceed: Callable[[dist.Work], object], work: dist.Work) -> object:
    issued = _take_up(work)
    if issued is not None and context.running is not None:
        for ticket in issued.tickets:
            context.running.observer.claimed(ticket)
    return proceed(work)


def _take_up(work: dist.Work) -> _Issued | None:
    issued = _works.get(work)
    if issued is not None:
        _latest.work = None  # it holds the call's tensors
    return issued


def _start_batch(proceed: waits.Method, group: dist.ProcessGroup, device: torch.device) -> object:
    result = proceed(group, device)
    state = _state_of(group) if torch.device(device).type == "cuda" else None
    if state is not None:
        state.batch = []
    return result


def _end_batch(proceed: waits.Method, group: dist.ProcessGroup, device: torch.device) -> object:
    state = _states.get(group)
    if state is None or state.batch is None:
        return proceed(group, device)
    tickets, state.batch = state.batch, None
    work = proceed(group, device)
    if work is not None:
        _works[work] = _Issued(tickets)
    return work


def _report_split_of_world(proceed: groups.Proceed, request: groups.GroupRequest) -> groups.Made:
    """With `device_id`, NCCL makes a group by splitting the world, and so needs every rank."""
    world = dist.group.WORLD
    if context.running is None or not request.members or world is None:
        return proceed(request)
    if world.bound_device_id is None or _state_of(world) is None:
        return proceed(request)
    if "nccl" not in request.backend:
        return proceed(request)
    with _all_members_join(context.running.observer, world, "split_group"):
        return proceed(request)


def _split_group(
    proceed: waits.Method, parent: dist.ProcessGroup, *args: Any, **kwargs: Any
) -> object:
    if context.running is None or _state_of(parent) is None:
        return proceed(parent, *args, **kwargs)
    with _all_members_join(context.running.observer, parent, "split_group"):
        return proceed(parent, *args, **kwargs)


def _shut_down(proceed: Callable[[dist.ProcessGroup], None], group: dist.ProcessGroup) -> None:
    """Destroying a group waits for its calls. Which of the rank's those are is not known here."""
    state = _states.get(group)
    if state is None or context.running is None or group is not dist.group.WORLD:
        proceed(group)
        return
    with synchronizing(context.running.observer):
        proceed(group)


@contextmanager
def _all_members_join(
    observer: Observer, carrier: dist.ProcessGroup, op: Any, blameless: bool = False
) -> Iterator[None]:
    """Report a step that NCCL takes on the host, outside the order of the group's calls."""
    followed = observer.groups.find(carrier)
    if followed is None:
        yield
        return
    name, members, default = followed.group
    group = Group(f"{name}/{op}", members, default)
    ticket = observer.enter(group, Operation(op), timed=followed.timed, blameless=blameless)
    with _blocked_on(observer, [] if blameless else [ticket]):
        yield


@contextmanager
def _blocked_on(observer: Observer, tickets: Sequence[int]) -> Iterator[None]:
    """Unlike `Observer.waiting`, this takes an error for no sign that the calls were given up."""
    if not tickets:
        yield
        return
    thread = threading.get_ident()
    observer.set_waits(thread, tuple(tickets))
    try:
        yield
    finally:
        observer.set_waits(thread, ())


def _state_of(group: dist.ProcessGroup) -> _GroupState | None:
    if group not in _states:
        _states[group] = _GroupState() if torch_internals.has_nccl(group) else None
    return _states[group]


def _device_of(call: calls.Call, connected: set[torch.device]) -> torch.device:
    """A barrier has no tensor. NCCL takes a device that the group has used, or else guesses."""
    tensors: Sequence[Any] = call.operation.inputs or call.operation.outputs
    if tensors:
        device: torch.device = tensors[0].device
        return device
    named = call.argument("device_ids", ())
    if connected and not named:
        return min(connected, key=lambda device: device.index)
    return torch.device("cuda", named[0] if named else dist.get_rank() % torch.cuda.device_count())
