"""Tell when ranks run different units, whose collectives would otherwise match by size.

A unit's tag travels at the end of each rank's part of every gather and reduction. It is a row of
zeros and ones, half of each. So a sum of tags has zeros where ours does only if all are ours, and
that holds exactly in any dtype.
"""

import random

import torch

LENGTH = 32  # two units have the same tag once in 600 million times


class Tag:
    """One bucket's tag."""

    def __init__(self, seed: int, owner: str) -> None:
        self._owner = owner
        ones = random.Random(seed).sample(range(LENGTH), LENGTH // 2)
        self._bits = [index in ones for index in range(LENGTH)]
        self._on_cpu: dict[torch.dtype, torch.Tensor] = {}  # so that a device holds none at rest

    def tensor(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if dtype not in self._on_cpu:
            self._on_cpu[dtype] = torch.tensor(self._bits, device="cpu").to(dtype)
        return self._on_cpu[dtype].to(device, non_blocking=True)

    def check(self, arrived: torch.Tensor) -> None:
        """Raise unless the ranks' tags, end to end or summed, are ours.

        The host waits for the device here. If it ran ahead, ranks that have parted ways would go
        on to calls that do not match, and would hang before they could read the answer.
        """
        bits = list(map(bool, arrived.tolist()))
        if bits != self._bits * (len(bits) // LENGTH):
            raise RuntimeError(
                f"Ranks ran different sharded modules: this rank ran {self._owner}, and another "
                "rank sent it part of another module. Call the same sharded modules in the same "
                "order on every rank. If ranks choose between layers, as among experts, shard only "
                "the module that chooses."
            )
