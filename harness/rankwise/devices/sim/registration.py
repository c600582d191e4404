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
from rankwise.patching import patch
from rankwise.support import relying_on

_ACCELERATOR_FUNCTIONS = (
    "synchronize",
    "empty_cache",
    "memory_allocated",
    "max_memory_allocated",
    "reset_peak_memory_stats",
)

_FEATURE = "the sim device"

_lock = threading.Lock()
# torch withdraws a library's kernels when the library is collected.
_libraries: list[torch.library.Library] = []


def prepare() -> None:
    """Do the slow part of `register()` ahead, so that forks share it. It adds no device."""
    with _lock, relying_on("torch", _FEATURE):
        if internals.spare_device_type() is None:
            _load_kernels()


def register() -> torch.device:
    """Add the device to this process, for good, and return it. Call it before making a group."""
    with _lock, relying_on("torch", _FEATURE):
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
    internals.require_repoint()
    fallbacks = _library("_")
    fallbacks.fallback(host_call.run, kernels.DENSE)
    fallbacks.fallback(host_call.run, kernels.SPARSE)
    _implement("aten", kernels.aten_kernels())


def _add_device() -> None:
    internals.claim_spare_device_type(storage.NAME, device_module)
    _implement("aten", pinning.cpu_kernels())
    storage.route_storage_methods()
    collectives.teach_gloo()
    for name in _ACCELERATOR_FUNCTIONS:
        reason = "torch answers it in C++, from an allocator and a device guard that sim lacks"
        patch(torch.accelerator, name, getattr(device_module, name), reason=reason)


def _implement(namespace: str, entries: Iterable[tuple[str, str, Kernel]]) -> None:
    library = _library(namespace)
    with warnings.catch_warnings():
        # Some replace torch's own on purpose.
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, key, kernel in entries:
            library.impl(name, kernel, key)


def _library(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    return library
