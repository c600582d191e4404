"""Reads how many bytes a rank holds on its device."""

from dataclasses import dataclass

import torch

from rankwise.devices.account import Account, settle_cuda, unsettled_cuda_bytes


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes held by tensors: now, and at most since the peak was last reset."""

    current: int
    peak: int


def read(device: torch.device, account: Account, reset_peak: bool = False) -> DeviceMemory:
    """The running rank's figures. With `reset_peak`, its next peak starts from what it holds."""
    if device.type not in ("sim", "cuda"):
        raise RuntimeError(
            f"device_memory() counts bytes on sim or cuda, but this test runs on {device.type}. "
            'Pass device="accelerator" to the ranks marker, or run with --rank-device=sim.'
        )
    on_cuda = device.type == "cuda" and torch.cuda.is_initialized()
    change, highest = unsettled_cuda_bytes() if on_cuda else (0, 0)
    memory = DeviceMemory(
        current=account.current + change, peak=max(account.peak, account.current + highest)
    )
    if reset_peak:
        if on_cuda:
            settle_cuda(account)
        account.reset_peak()
    return memory
