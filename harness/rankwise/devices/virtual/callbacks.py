"""All that C++ asks of Python, by `ask` in native/python.h: rules, reports and refusals."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from rankwise.devices.virtual import internals, jobs, plans, races, runtime, state

_ACCESS = "str name{0}, ScalarType dtype{0}, int[] sizes{0}, int[] strides{0}, int[] facts{0}"
_TWO_ACCESSES = f"int epoch, int home, {_ACCESS.format(0)}, {_ACCESS.format(1)}"
_ARGUMENT = "str operator, str argument, Device device, Device expected"


def _refuse_device(index: int) -> NoReturn:
    raise torch.AcceleratorError(
        f"CUDA error: invalid device ordinal. There is no cuda:{index}: the last virtual GPU is "
        f"cuda:{torch.cuda.device_count() - 1}."
    )


def _refuse_event(index: int, streams_index: int) -> NoReturn:
    raise RuntimeError(
        f"Event device index {index} does not match recording stream's device index "
        f"{streams_index}. Use an event for each device."
    )


def _refuse_allocation(index: int, wanted: int, room: int) -> NoReturn:
    if state.is_bad_fork():
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. Keep its tensors on the CPU, as a "
            "DataLoader's workers should, or use the 'spawn' start method."
        )
    raise torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {wanted:,} bytes on virtual GPU {index}, which has "
        f"{max(room, 0):,} left."
    )


def _refuse_mixing(
    operator: str, argument: str, device: torch.device, expected: torch.device
) -> NoReturn:
    raise RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{expected} and {device}! Argument {argument!r} of {operator} is on {device}: move it "
        "with .to()."
    )


def _refuse_freed(operator: str, argument: str, device: torch.device, _: object) -> NoReturn:
    raise torch.AcceleratorError(
        f"CUDA error: an illegal memory access was encountered. Argument {argument!r} of "
        f"{operator} reaches past its storage on {device}, which was freed or shrunk."
    )


def _refuse_layout() -> NoReturn:
    raise NotImplementedError(
        "virtual GPUs hold dense and sparse COO tensors, and no compressed, quantized or strided "
        "nested ones. If nn.TransformerEncoder made this one, pass enable_nested_tensor=False."
    )


def register() -> None:
    functions: dict[str, Callable[..., Any]] = {
        "plan(str name, str overload, bool sparse) -> str": plans.plan,
        "finish(int[] jobs, bool blocking) -> bool": jobs.finish,
        "finish_early(int[] jobs, bool may_be_late) -> bool": jobs.finish_early,
        "new_job_number() -> int": jobs.new_number,
        "queue_kernel(int job, str name, int kernel) -> ()": jobs.queue_kernel,
        f"unordered({_TWO_ACCESSES}) -> ()": races.judge,
        f"refilled({_TWO_ACCESSES}) -> ()": races.report_refill,
        "synchronizing() -> ()": runtime.object_to_synchronizing,
        "refuse_device(int index) -> ()": _refuse_device,
        "refuse_event(int index, int streams_index) -> ()": _refuse_event,
        "refuse_allocation(int index, int wanted, int room) -> ()": _refuse_allocation,
        f"refuse_mixing({_ARGUMENT}) -> ()": _refuse_mixing,
        f"refuse_freed({_ARGUMENT}) -> ()": _refuse_freed,
        "refuse_layout() -> ()": _refuse_layout,
    }
    library = internals.lasting_library("rankwise", "FRAGMENT")
    for schema, function in functions.items():
        library.impl(library.define(schema), internals.never_compiled(function), "CPU")
