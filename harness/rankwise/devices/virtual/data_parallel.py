"""The copies between devices behind `nn.DataParallel`, which torch writes in CUDA's terms."""

from collections.abc import Sequence

import torch


def broadcast(tensor: torch.Tensor, devices: Sequence[int]) -> list[torch.Tensor]:
    return [tensor.to(torch.device("cuda", index), non_blocking=True) for index in devices]


def broadcast_all(
    tensors: Sequence[torch.Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[torch.Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [broadcast(tensor, devices) for tensor in tensors]
    return [[each[position] for each in copies] for position in range(len(devices))]


def scatter(
    tensor: torch.Tensor,
    devices: Sequence[int],
    sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[torch.cuda.Stream | None] | None,
) -> list[torch.Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    moved = []
    for position, chunk in enumerate(chunks):
        with torch.cuda.stream(streams[position] if streams else None):
            moved += broadcast(chunk, [devices[position]])
    return moved


def gather(tensors: Sequence[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    device = "cuda" if destination is None else "cpu" if destination == -1 else destination
    return torch.cat([tensor.to(device, non_blocking=destination != -1) for tensor in tensors], dim)
