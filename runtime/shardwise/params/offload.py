"""Copies between the CPU and the compute device."""

from collections.abc import Callable, Sequence

import torch

from shardwise.comm import Pending
from shardwise.params.options import Options


def to_rest(tensor: torch.Tensor, options: Options, *, copy: bool = False) -> torch.Tensor:
    """Put a tensor where shards are kept. Its values are there when this returns."""
    device = options.resting_device
    if tensor.device == device and not copy:
        return tensor
    # CUDA overlaps a copy with compute only if the host's side is pinned.
    pinned = device.type == "cpu" and options.device.type == "cuda"
    resting = torch.empty(tensor.shape, dtype=tensor.dtype, device=device, pin_memory=pinned)
    return resting.copy_(tensor)


class Uploader:
    """Uploads offloaded shards and gathers them on a stream of its own, beside compute."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device)
        self._stream = self._api.Stream(device)

    def start(
        self, shards: Sequence[torch.Tensor], gather: Callable[[list[torch.Tensor]], Pending]
    ) -> Pending:
        with self._api.stream(self._stream):
            uploaded = [shard.to(self._device, non_blocking=True) for shard in shards]
            copied = self._stream.record_event()
            pending = gather(uploaded)

        def finish() -> torch.Tensor:
            # The host may write to the shards once this returns, so the copies must have read them.
            copied.synchronize()
            with self._api.stream(self._stream):
                gathered = pending.wait()
            compute = self._api.current_stream(self._device)
            compute.wait_stream(self._stream)
            # Else the next upload could be given this memory while compute still reads it.
            gathered.record_stream(compute)
            return gathered

        return Pending([], finish)
