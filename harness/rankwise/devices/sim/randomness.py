"""The device's default random generator, which is apart from the CPU's, as a GPU's is.

Its state has the layout of CUDA's, a seed and an offset, because DTensor edits the offset to give
each shard its own numbers.
"""

import contextlib
import hashlib
import struct
import weakref
from collections.abc import Iterator

import torch

from rankwise.devices.account import Account, account_in_use

_LAYOUT = struct.Struct("=QQ")
_OFFSET_STEP = 4  # CUDA's offsets are multiples of 4, and DTensor counts on it.

# An account stands for a rank, so thread ranks swap generators as they swap accounts.
_states: weakref.WeakKeyDictionary[Account, tuple[int, int]] = weakref.WeakKeyDictionary()


def manual_seed(seed: int) -> None:
    _states[account_in_use()] = (seed % 2**64, 0)


def initial_seed() -> int:
    return _state()[0]


def get_state() -> torch.Tensor:
    return torch.frombuffer(bytearray(_LAYOUT.pack(*_state())), dtype=torch.uint8).clone()


def set_state(state: torch.Tensor) -> None:
    if state.dtype != torch.uint8 or state.shape != (_LAYOUT.size,):
        raise ValueError(
            f"sim's random state is {_LAYOUT.size} bytes, but this one is {state.dtype} of shape "
            f"{tuple(state.shape)}. Pass what torch.sim.get_rng_state() returned."
        )
    _states[account_in_use()] = _LAYOUT.unpack(bytes(state.tolist()))


@contextlib.contextmanager
def drawing_for_device() -> Iterator[None]:
    """Lend the CPU's generator to one of the device's operators: many accept no other."""
    seed, offset = _state()
    _states[account_in_use()] = (seed, offset + _OFFSET_STEP)
    digest = hashlib.blake2b(_LAYOUT.pack(seed, offset), digest_size=8).digest()
    generator = torch.default_generator
    host_state = generator.get_state()
    generator.manual_seed(int.from_bytes(digest, "big"))
    try:
        yield
    finally:
        generator.set_state(host_state)


def _state() -> tuple[int, int]:
    # A rank that was seeded before the device existed still gets its seed.
    return _states.setdefault(account_in_use(), (torch.initial_seed(), 0))
