"""Rank 0's values, for every rank to start from."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from shardwise import comm
from shardwise.params.options import Options

# Small tensors share a broadcast, up to this size. More would add to the peak of memory.
_BATCH_BYTES = 1 << 24


def from_rank0(tensors: Sequence[torch.Tensor], options: Options) -> Iterator[torch.Tensor]:
    """Yield a contiguous copy of rank 0's value of each tensor, on a device that the group uses."""
    device = comm.transport_device(options.group)
    if device.type == options.device.type:
        device = options.device
    for batch in _batches(tensors):
        values = [
            tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
            for tensor in batch
        ]
        # As bytes, since backends do not know every dtype.
        parts = [value.view(-1).view(torch.uint8) for value in values if value.numel()]
        if len(parts) == 1:
            dist.broadcast(parts[0], group=options.group, group_src=0)
        elif parts:
            joined = torch.cat(parts)
            dist.broadcast(joined, group=options.group, group_src=0)
            for part, received in zip(parts, joined.split([len(p) for p in parts]), strict=True):
                part.copy_(received)
        yield from values


def _batches(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    batches: list[list[torch.Tensor]] = []
    room = 0
    for tensor in tensors:
        if not batches or tensor.nbytes > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(tensor)
        room -= tensor.nbytes
    return batches
