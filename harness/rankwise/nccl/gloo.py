"""Lets gloo carry the tensors of virtual GPUs, in the calls that it has a CUDA form of.

Gloo is given their host views. `gloo_streams` has its uses of them checked for races.
"""

from typing import Any

import torch
import torch.distributed as dist

from rankwise.devices import virtual
from rankwise.dispatch import calls, waits
from rankwise.dispatch.hooks import Stage
from rankwise.dispatch.internals import CPU_KEYS, SPARSE_CPU_KEYS, Future
from rankwise.nccl import gloo_streams, internals
from rankwise.nccl.checks import tensors_of

__tracebackhide__ = True

_HOST_ONLY = (
    "all_gather_coalesced",
    "all_gather_into_tensor_coalesced",
    "all_reduce_coalesced",
    "recv",
    "send",
)
_STANDS_FOR = "_rankwise_on_device"  # an attribute of a host view


def install() -> None:
    gloo_streams.install()
    calls.add_hook(Stage.LOWER, _launch_on_host_views)
    for owner, method in ((Future, "value"), (Future, "wait"), (dist.Work, "result")):
        waits.add_hook(owner, method, Stage.LOWER, _give_device_tensors)


def _launch_on_host_views(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
    inputs, outputs = tensors_of(call.operation)
    tensors = [*inputs, *outputs]
    if not (isinstance(call, calls.OperatorCall) and tensors and call.is_on_cuda):
        return proceed(call)
    if not internals.is_gloo_on_cuda(call.group):
        return proceed(call)
    if call.operation.op in _HOST_ONLY:
        raise RuntimeError(
            f"{call.operation.op}: unsupported device type cuda. Gloo has this call only for CPU "
            "tensors. Use nccl, or move them to the CPU."
        )
    virtual.finish_ahead(tensors[0].device, early=call.argument("async_op", True))
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def lower(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(lower, value))
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        # Gloo copies a CUDA tensor to the host, so it takes gaps here that it does not on the CPU.
        if value.is_sparse or not value.is_contiguous():
            view = value.detach().cpu()
            copies.append((value, view))
        else:
            view = virtual.host_view(value)
        setattr(view, _STANDS_FOR, value)
        return view

    keys = SPARSE_CPU_KEYS if tensors[0].is_sparse else CPU_KEYS
    work = proceed(call.restated(keys, lower(list(call.args))))
    if copies and work is not None:
        work.wait()
        written = outputs or inputs
        for tensor, copy in copies:
            if any(tensor is each for each in written):
                with torch.no_grad():
                    tensor.copy_(copy)
    return work


def _give_device_tensors(proceed: waits.Method, handle: object) -> object:
    value = proceed(handle)
    if type(value) is list and any(hasattr(each, _STANDS_FOR) for each in value):
        return [getattr(each, _STANDS_FOR, each) for each in value]
    return value
