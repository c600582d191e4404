"""The first rank's values, for every rank to start from."""

from collections.abc import Iterator, Sequence

import torch

from shardwise import comm
from shardwise.tensor import pieces

# Small tensors share a broadcast, up to this size. More would add to the peak of memory.
_BATCH_BYTES = 1 << 24


def from_first_rank(
    tensors: Sequence[torch.Tensor], team: comm.Team, compute: torch.device
) -> Iterator[torch.Tensor]:
    """Yield a contiguous copy of the first rank's piece of each, on a device that the team uses.

    A tensor on 'meta' stays there.
    """
    device = compute if team.device.type == compute.type else team.device
    for batch in _batches(tensors):
        values = [_copy(pieces.piece_of(tensor), device) for tensor in batch]
        parts = [v.view(-1).view(torch.uint8) for v in values if v.numel() and not v.is_meta]
        if len(parts) == 1:
            team.broadcast_(parts[0])
        elif parts:
            joined = team.broadcast_(torch.cat(parts))
            for part, received in zip(parts, joined.split([len(p) for p in parts]), strict=True):
                part.copy_(received)
        yield from values


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    device = tensor.device if tensor.is_meta else device
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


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
