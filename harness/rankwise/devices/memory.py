"""Reads how many bytes a rank holds on its device."""

from dataclasses import dataclass

import torch

from rankwise.devices.sim import Account


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes held by tensors: now, and at most since the peak was last reset."""

    current: int
    peak: int


def read(device: torch.device, account: Account, reset_peak: bool = False) -> DeviceMemory:
    """The figures up to now. With `reset_peak`, the next peak starts from the current bytes."""
    if device.type == "sim":
        memory = DeviceMemory(account.current, account.peak)
        if reset_peak:
            account.reset_peak()
    elif device.type == "cuda":
        memory = DeviceMemory(
            torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        )
        if reset_peak:
            torch.cuda.reset_peak_memory_stats(device)
    else:
        raise RuntimeError(
            f"device_memory() counts bytes on sim or cuda, but this test runs on {device.type}. "
            'Pass device="accelerator" to the ranks marker, or run with --rank-device=sim.'
        )
    return memory
