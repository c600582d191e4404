"""The arguments of `shard_module`, checked."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

STRATEGIES = ("full_shard", "shard_grad_op", "no_shard")


@dataclass(frozen=True)
class Options:
    strategy: str
    device: torch.device
    cpu_offload: bool
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    group: dist.ProcessGroup | None

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise ValueError(
                f"strategy={self.strategy!r} is unknown. "
                f"Pass one of {', '.join(map(repr, STRATEGIES))}."
            )
        if not isinstance(self.cpu_offload, bool):
            raise TypeError(f"cpu_offload={self.cpu_offload!r} is not a bool. Pass True or False.")
        for name in ("param_dtype", "reduce_dtype"):
            dtype = getattr(self, name)
            if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
                raise TypeError(
                    f"{name}={dtype!r} is not a floating-point dtype. "
                    "Pass one such as torch.bfloat16, or None."
                )
        if self.device.type == "meta":
            raise ValueError("Nothing can be computed on 'meta'. Pass a real device.")

    @property
    def sharded(self) -> bool:
        return self.strategy != "no_shard"

    @property
    def frees_after_forward(self) -> bool:
        return self.strategy == "full_shard"

    @property
    def resting_device(self) -> torch.device:
        """Where shards and their gradients are kept."""
        return torch.device("cpu") if self.cpu_offload else self.device

    @property
    def uploads(self) -> bool:
        return self.resting_device != self.device
