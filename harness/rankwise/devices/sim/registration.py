"""Adds the device to torch."""

import functools
import threading
import warnings

import torch

from rankwise.devices.sim import collectives, device_module, host_call, internals, kernels, storage
from rankwise.devices.sim.internals import Kernel

_lock = threading.Lock()
# torch withdraws a library's kernels when the library is collected.
_libraries: list[torch.library.Library] = []


def prepare() -> None:
    """Do the part of `register()` that changes nothing in torch, so that forks share it."""
    _kernels()


def register() -> torch.device:
    """Add the device to this process, for good, and return it. Call it before making a group."""
    with _lock:
        if not _libraries:
            _register()
    return storage.device()


@functools.cache
def _kernels() -> dict[str, list[tuple[str, str, Kernel]]]:
    return {"aten": list(kernels.aten_kernels()), "c10d": list(collectives.c10d_kernels())}


def _register() -> None:
    if taken_by := internals.spare_device_type():
        raise RuntimeError(
            f"sim needs torch's one spare device type, but {taken_by!r} has taken it in this "
            "process. Run on another device, or without the package that adds that one."
        )
    internals.claim_spare_device_type(storage.NAME, device_module)
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(host_call.run, kernels.DENSE)
    fallbacks.fallback(host_call.run, kernels.SPARSE)
    _libraries.append(fallbacks)
    with warnings.catch_warnings():
        # c10d has kernels for the spare device, which expect a backend of its own.
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for namespace, entries in _kernels().items():
            library = torch.library.Library(namespace, "IMPL")
            _libraries.append(library)
            for name, key, kernel in entries:
                library.impl(name, kernel, key)
    storage.route_storage_methods()
    collectives.teach_gloo()
