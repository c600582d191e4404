"""Puts the backend into torch's process groups, and takes their calls on cuda to it."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise.devices import virtual
from rankwise.dispatch import calls, waits
from rankwise.dispatch.hooks import Stage
from rankwise.fake.scheduler import Scheduler
from rankwise.nccl import checks, gloo, internals, streams
from rankwise.nccl.backend import ProcessGroupNCCL
from rankwise.nccl.late_kernels import Backlog
from rankwise.nccl.sockets import SocketNetwork
from rankwise.nccl.threads import ThreadNetwork

__tracebackhide__ = True

# C++ can hold no backend that is written in Python. It gets a placeholder, and these are kept here.
_backends: weakref.WeakKeyDictionary[object, ProcessGroupNCCL] = weakref.WeakKeyDictionary()


def install(waiting: Callable[[Sequence[int], bool], AbstractContextManager[object]]) -> None:
    """Call it once, after `virtual.install`. `waiting` surrounds each wait of the host for calls.

    It takes their tickets, and whether the wait has a limit.
    """
    ProcessGroupNCCL.host = streams.Host(SocketNetwork(), waiting)
    virtual.use_backlog(Backlog(lambda: ProcessGroupNCCL.host.network))
    internals.replace_nccl(ProcessGroupNCCL)
    streams.answer_for_works()
    gloo.install()
    calls.add_hook(Stage.CHECK, _check)
    calls.add_hook(Stage.SIMULATE, _carry)
    hooks: dict[str, waits.Method] = {
        "_register_backend": _register_backend,
        "_get_backend": _get_backend,
        "split_group": _split_group,
    }
    for name in ("_start_coalescing", "_end_coalescing"):
        hooks[name] = functools.partial(_on_cuda, name)
    for name in ("shutdown", "abort", "set_timeout"):
        hooks[name] = functools.partial(_on_every_device, name)
    hooks["_get_sequence_number_for_group"] = _sequence_number
    for name, hook in hooks.items():
        if hasattr(dist.ProcessGroup, name):
            waits.add_hook(dist.ProcessGroup, name, Stage.SIMULATE, hook)


def use_threads(scheduler: Scheduler) -> None:
    """The ranks of this process are threads, so groups meet in memory and block by handing over."""
    ProcessGroupNCCL.host = ProcessGroupNCCL.host._replace(network=ThreadNetwork(scheduler))


def _check(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    backend = _backends.get(call.group)
    if backend is not None:
        if call.is_on_cuda:
            backend.check(call)
        elif call.operation.inputs and internals.device_types(call.group) == ["cuda"]:
            inputs, _ = checks.tensors_of(call.operation)
            raise checks.refusal_of_host_tensor(call.operation, inputs[0].device.type)
    return proceed(call)


def _carry(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    backend = _backends.get(call.group)
    if backend is None or not call.is_on_cuda:
        return proceed(call)
    return backend.carry(call)


def _register_backend(
    proceed: waits.Method,
    group: Any,
    device: torch.device,
    backend_type: object,
    backend: Any = None,
) -> object:
    if isinstance(backend, ProcessGroupNCCL):
        _backends[group] = backend
        backend.holder = weakref.ref(group)
        backend = internals.placeholder(backend.rank(), backend.size())
    return proceed(group, device, backend_type, backend)


def _serving(group: object, device: torch.device | str) -> ProcessGroupNCCL | None:
    return _backends.get(group) if torch.device(device).type == "cuda" else None


def _get_backend(proceed: waits.Method, group: object, device: torch.device) -> object:
    return _serving(group, device) or proceed(group, device)


def _on_cuda(name: str, proceed: waits.Method, group: object, device: torch.device) -> object:
    backend = _serving(group, device)
    return proceed(group, device) if backend is None else getattr(backend, name)()


def _on_every_device(
    name: str, proceed: waits.Method, group: object, *args: Any, **kwargs: Any
) -> object:
    backend = _backends.get(group)
    if backend is not None:
        getattr(backend, name)(*args, **kwargs)
        if internals.device_types(group) == ["cuda"]:
            return None
    return proceed(group, *args, **kwargs)


def _sequence_number(proceed: waits.Method, group: object) -> object:
    backend = _backends.get(group)
    return proceed(group) if backend is None else internals.sequence_number(backend)


def _split_group(proceed: waits.Method, parent: Any, *args: Any, **kwargs: Any) -> object:
    backend = _backends.get(parent)
    if backend is None:
        return proceed(parent, *args, **kwargs)
    return _split(parent, backend, *args, **kwargs)


def _split(
    parent: dist.ProcessGroup,
    backend: ProcessGroupNCCL,
    ranks: Sequence[int],
    timeout: timedelta | None = None,
    opts: Any = None,
    group_name: str | None = None,
    group_desc: str | None = None,
    device_types: Sequence[torch.device] | None = None,
) -> dist.ProcessGroup | None:
    if parent.rank() not in ranks:
        return None
    rank, size = list(ranks).index(parent.rank()), len(ranks)
    name = group_name or f"{parent.group_name}:split:{list(ranks)}"
    store = dist.PrefixStore(f"{name}/", backend.store)
    options = copy.copy(opts or backend.options)
    timeout = internals.override_timeout(options, timeout)
    options.group_name = name
    child = ProcessGroupNCCL(store, rank, size, options)
    backends: dict[str, Any] = {"cuda": child}
    kinds = [each.type for each in device_types or ()] or internals.device_types(parent)
    if "cpu" in kinds:
        on_host = dist.PrefixStore("cpu/", store)
        backends["cpu"] = dist.ProcessGroupGloo(on_host, rank, size, timeout)
    group: dist.ProcessGroup = internals.new_group(store, rank, size, backends)
    internals.name_group(group, name, group_desc or f"{parent.group_desc}:split")
    if backend.bound_device_id is not None:
        child.eager_connect_single_device(backend.bound_device_id)
    return group
