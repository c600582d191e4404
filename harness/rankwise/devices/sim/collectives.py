"""Lets gloo carry the device's tensors, by handing it their host views."""

import torch
import torch.distributed as dist

from rankwise.devices.sim import internals, storage
from rankwise.devices.sim.host_call import HostCall
from rankwise.dispatch import calls, waits
from rankwise.dispatch.hooks import Stage
from rankwise.dispatch.internals import (
    CPU_KEYS,
    SPARE_DEVICE,
    SPARSE_CPU_KEYS,
    SPARSE_SPARE_DEVICE,
    Future,
)


def teach_gloo() -> None:
    """Make groups that ask for "gloo" serve the device too, and give results on it."""
    dist.Backend.backend_capability["gloo"].append(storage.NAME)
    dist.Backend.default_device_backend_map[storage.NAME] = "gloo"
    calls.add_hook(Stage.LOWER, _launch_on_host_views)
    for owner, method in ((Future, "value"), (Future, "wait"), (dist.Work, "result")):
        waits.add_hook(owner, method, Stage.LOWER, _give_device_tensors)


def _launch_on_host_views(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    if not isinstance(call, calls.OperatorCall):
        return proceed(call)
    sparse = call.keys.has(SPARSE_SPARE_DEVICE)
    if not sparse and not call.keys.has(SPARE_DEVICE):
        return proceed(call)
    with internals.without_torch_function():
        host_call = HostCall(call.operator.overload)
        args, _ = host_call.arguments(tuple(call.args), {})
        on_host = call.restated(SPARSE_CPU_KEYS if sparse else CPU_KEYS, args)
        work = proceed(on_host)
        if sparse and work is not None:
            # A sparse sum lands in new memory, which the device's tensor can take only afterwards.
            work.wait()
        call.result = host_call.result(on_host.result)
        call.work = on_host.work
    return work


def _give_device_tensors(proceed: waits.Method, handle: object) -> object:
    """Gloo completes its work with the tensors that it was given, and those are host views."""
    value = proceed(handle)
    if isinstance(value, list) and any(map(_is_host_view, value)):
        return [storage.to_device(item) if _is_host_view(item) else item for item in value]
    return value


def _is_host_view(value: object) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and storage.is_host_view(value)
