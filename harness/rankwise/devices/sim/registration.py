"""Adds the device to torch."""

import functools
import threading
import warnings
from collections.abc import Iterable

import torch

from rankwise.devices.sim import (
    collectives,
    device_module,
    host_call,
    internals,
    kernels,
    pinning,
    storage,
)
from rankwise.devices.sim.internals import Kernel

# torch answers these in C++, from an allocator and a device guard that sim cannot supply.
_ACCELERATOR_FUNCTIONS = (
    "synchronize",
    "empty_cache",
    "memory_allocated",
    "max_memory_allocated",
    "reset_peak_memory_stats",
)

_lock = threading.Lock()
# torch withdraws a library's kernels when the library is collected.
_libraries: list[torch.library.Library] = []


def prepare() -> None:
    """Do the slow part of `register()` ahead, so that forks share it. It adds no device."""
    with _lock:
        if internals.can_repoint() and internals.spare_device_type() is None:
            _load_kernels()


def register() -> torch.device:
    """Add the device to this process, for good, and return it. Call it before making a group."""
    if not internals.can_repoint():
        raise RuntimeError(
            f"sim cannot resize a storage on torch {torch.__version__}, which has no way to move "
            "one to other memory. Install torch 2.13 or newer, or run on another device."
        )
    with _lock:
        taken_by = internals.spare_device_type()
        if taken_by is None:
            _load_kernels()
            _add_device()
        elif taken_by != storage.NAME:
            raise RuntimeError(
                f"sim needs torch's one spare device type, but {taken_by!r} has taken it in this "
                "process. Run on another device, or without the package that adds that one."
            )
    return storage.device()


@functools.cache
def _load_kernels() -> None:
    """Give the spare device type its kernels, which nothing reaches until the device is added."""
    fallbacks = _library("_")
    fallbacks.fallback(host_call.run, kernels.DENSE)
    fallbacks.fallback(host_call.run, kernels.SPARSE)
    _implement("aten", kernels.aten_kernels())
    _implement("c10d", collectives.c10d_kernels())


def _add_device() -> None:
    internals.claim_spare_device_type(storage.NAME, device_module)
    _implement("aten", pinning.cpu_kernels())
    storage.route_storage_methods()
    collectives.teach_gloo()
    for name in _ACCELERATOR_FUNCTIONS:
        setattr(torch.accelerator, name, getattr(device_module, name))


def _implement(namespace: str, entries: Iterable[tuple[str, str, Kernel]]) -> None:
    library = _library(namespace)
    with warnings.catch_warnings():
        # Some replace torch's own on purpose: c10d's for the spare device expect a backend for it.
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, key, kernel in entries:
            library.impl(name, kernel, key)


def _library(namespace: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]
