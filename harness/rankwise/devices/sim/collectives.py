"""Lets gloo carry the device's tensors, by handing it their host views."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankwise.devices.sim import internals, kernels, storage
from rankwise.devices.sim.host_call import HostCall
from rankwise.devices.sim.internals import Kernel, Operator


def c10d_kernels() -> Iterator[tuple[str, str, Kernel]]:
    """(operator, dispatch key, kernel) for each collective that the CPU has."""
    for key, host_key, host_keys in (
        (kernels.DENSE, "CPU", internals.CPU_KEYS),
        (kernels.SPARSE, "SparseCPU", internals.SPARSE_CPU_KEYS),
    ):
        for name in sorted(internals.operators_with_kernel(host_key)):
            if name.startswith("c10d::"):
                kernel = functools.partial(_communicate, kernels.find(name), host_keys)
                yield name.removeprefix("c10d::"), key, kernel


def teach_gloo() -> None:
    """Make groups that ask for "gloo" serve the device too, and give results on it."""
    dist.Backend.backend_capability["gloo"].append(storage.NAME)
    dist.Backend.default_device_backend_map[storage.NAME] = "gloo"
    # gloo completes its work with the tensors that it was given, and those are host views.
    for owner, method in (
        (internals.Future, "value"),
        (internals.Future, "wait"),
        (dist.Work, "result"),
    ):
        setattr(owner, method, _giving_device_tensors(getattr(owner, method)))


def _communicate(
    op: Operator, host_keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any
) -> Any:
    with internals.without_torch_function():
        call = HostCall(op)
        positional, named = call.arguments(args, kwargs)
        # A fresh dispatch would show the call a second time to whatever observes collectives.
        result = op.redispatch(host_keys, *positional, **named)
        if host_keys is internals.SPARSE_CPU_KEYS:
            # A sparse sum lands in new memory, which the device's tensor can take only afterwards.
            dist.Work.unbox(result[-1]).wait()
        return call.result(result)


def _giving_device_tensors(method: Kernel) -> Kernel:
    @functools.wraps(method)
    def wrapper(self: object) -> Any:
        value = method(self)
        if isinstance(value, list) and any(map(_is_host_view, value)):
            return [storage.to_device(item) if _is_host_view(item) else item for item in value]
        return value

    return wrapper


def _is_host_view(value: object) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and storage.is_host_view(value)
