"""Lists the GPUs that ranks will see, without initialising CUDA here: that would break forks.

A short-lived process asks the driver. NVML could answer in place, but it ignores
CUDA_VISIBLE_DEVICES and numbers GPUs its own way, so a lease could name the wrong one.
"""

import ctypes
import functools
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_PROBE = Path(__file__).with_name("cuda_probe.py")
_PROBE_SECONDS = 120
_SETTINGS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a MIG instance of one."""

    index: int
    """Its CUDA ordinal, which depends on this process's environment."""
    name: str
    """Its UUID, which is the same for every process on the machine."""


def are_virtual() -> bool:
    """Whether this process has virtual GPUs. Asking loads nothing of them."""
    virtual = sys.modules.get("rankwise.devices.virtual")
    return bool(virtual and virtual.installed())


def visible_gpus() -> list[Gpu]:
    """The GPUs in CUDA's order. There are none if torch has no CUDA build or there is no driver."""
    import torch

    if torch.version.cuda is None:
        return []
    names = _ask_driver(tuple(os.environ.get(setting) for setting in _SETTINGS))
    return [Gpu(index, name) for index, name in enumerate(names)]


def confining_to(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The environment in which a process sees these GPUs alone, as cuda:0 and onwards."""
    if not gpus:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu.index].strip() if visible else str(gpu.index) for gpu in gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def driver_has_started() -> bool:
    """Whether this process has started CUDA. A `backward()` does, and torch never says so."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.pointer(ctypes.c_int())) == 0)


@functools.cache
def _ask_driver(settings: tuple[str | None, ...]) -> tuple[str, ...]:
    """The probe reads the settings from its environment; here they only key the cache."""
    try:
        probe = subprocess.run(
            [sys.executable, "-I", "-S", str(_PROBE)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        fault = f"no answer in {_PROBE_SECONDS} s"
    else:
        if probe.returncode == 0:
            return tuple(probe.stdout.split())
        fault = probe.stderr.strip() or f"exit status {probe.returncode}"
    warnings.warn(
        f"The CUDA driver could not list its GPUs ({fault}), so none will be used. "
        "Check CUDA_VISIBLE_DEVICES, and the driver with nvidia-smi.",
        RuntimeWarning,
        stacklevel=3,
    )
    return ()
