"""`torch.sim`: what torch's device-agnostic code expects of `torch.cuda`'s counterpart.

There is one device, and all its work is done by the time a call returns, so streams and events
order nothing.
"""

import contextlib
from typing import Any

import torch

from rankwise.devices.account import account_in_use
from rankwise.devices.sim import randomness, storage

# Activation checkpointing replays the device's random numbers only if this is set.
_initialized = True

manual_seed = manual_seed_all = randomness.manual_seed
initial_seed = randomness.initial_seed


class Event(torch.Event):
    """An event that has happened as soon as it is recorded."""

    def synchronize(self) -> None:
        """It has always happened."""


class Stream(torch.Stream):
    """The device's one stream. torch's versions of these methods refuse a subclass of its event."""

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: object) -> None:
        """It has always happened."""


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    """`torch.manual_seed` seeds a device only if its module has this."""
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: object) -> None:
    """Every index names the one device."""


def device(device: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def current_stream(device: object = None) -> Stream:
    return Stream(storage.device())


default_stream = current_stream


def stream(stream: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def set_stream(stream: object) -> None:
    """Every stream is the same one."""


def synchronize(device: object = None) -> None:
    """Nothing is ever pending."""


def empty_cache() -> None:
    """Nothing is cached."""


def memory_allocated(device: object = None) -> int:
    return account_in_use().current


def max_memory_allocated(device: object = None) -> int:
    return account_in_use().peak


def reset_peak_memory_stats(device: object = None) -> None:
    account_in_use().reset_peak()


def get_rng_state(device: object = None) -> torch.Tensor:
    return randomness.get_state()


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    randomness.set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """None, so `torch.autocast("sim")` warns that it is turning itself off."""
    return []
