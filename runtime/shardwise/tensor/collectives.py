"""Collectives along one mesh dimension, for every dtype, in a form that torch.compile can trace.

Pieces and shapes are listed by position in the mesh.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from shardwise import comm
from shardwise.comm import Axis
from shardwise.tensor.torch_private import group_named, is_traced

Item = TypeVar("Item")
Shapes = Sequence[Sequence[int]]

# What both gloo and NCCL carry and add.
_NATIVE = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.int8, torch.uint8, torch.int32, torch.int64}
)


def gather(piece: torch.Tensor, shapes: Shapes, axis: Axis) -> list[torch.Tensor]:
    """Every rank's piece."""
    return _unpack(
        _start("gather", piece.reshape(-1), [], _sizes(shapes, axis), axis), shapes, axis
    )


def exchange(pieces: Sequence[torch.Tensor], shapes: Shapes, axis: Axis) -> list[torch.Tensor]:
    """Send each rank one of `pieces`, and receive pieces of `shapes`."""
    send = _sizes([piece.shape for piece in pieces], axis)
    flat = _start("exchange", _pack(pieces, axis), send, _sizes(shapes, axis), axis)
    return _unpack(flat, shapes, axis)


def sum_pieces(pieces: Sequence[torch.Tensor], axis: Axis) -> torch.Tensor:
    """The sum over the ranks of the piece at this rank's position."""
    send, mine = _sizes([piece.shape for piece in pieces], axis), pieces[axis.position]
    return _start("sum_pieces", _pack(pieces, axis), send, [mine.numel()], axis).view(mine.shape)


def sum_all(local: torch.Tensor, axis: Axis) -> torch.Tensor:
    """The sum over the ranks."""
    return _start("sum_all", local.reshape(-1), [], [local.numel()], axis).view(local.shape)


def _in_group_order(items: Sequence[Item], axis: Axis) -> list[Item]:
    return [items[position] for position in axis.positions]


def _sizes(shapes: Shapes, axis: Axis) -> list[int]:
    return [int(math.prod(shape)) for shape in _in_group_order(shapes, axis)]


def _pack(pieces: Sequence[torch.Tensor], axis: Axis) -> torch.Tensor:
    return torch.cat([piece.reshape(-1) for piece in _in_group_order(pieces, axis)])


def _unpack(flat: torch.Tensor, shapes: Shapes, axis: Axis) -> list[torch.Tensor]:
    arrived = dict(zip(axis.positions, flat.split_with_sizes(_sizes(shapes, axis)), strict=True))
    return [arrived[position].view(shape) for position, shape in enumerate(shapes)]


def _start(
    kind: str, flat: torch.Tensor, send: list[int], receive: list[int], axis: Axis
) -> torch.Tensor:
    if is_traced(flat):
        traced: torch.Tensor = _collective(kind, flat, send, receive, axis.group.group_name)
        return traced
    return _communicate(kind, flat, send, receive, axis.group)


def _communicate(
    kind: str, flat: torch.Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    if flat.is_meta:
        return flat.new_empty(sum(receive))
    if flat.is_cpu and (device := comm.transport_device(group)).type != "cpu":
        # Offloaded parameters rest on the CPU, whose tensors NCCL cannot carry.
        return _communicate(kind, flat.to(device), send, receive, group).cpu()
    # Some of the addends of a float16 sum may overflow where all of them would not.
    if flat.dtype not in _NATIVE or (flat.dtype == torch.float16 and kind.startswith("sum")):
        return _communicate_recoded(kind, flat, send, receive, group)
    match kind:
        case "gather":
            return comm.all_gather(flat, receive, group).wait()
        case "exchange":
            return comm.exchange(flat, send, receive, group).wait()
        case "sum_pieces":
            return comm.reduce_scatter(flat, send, group).wait()
        case _:
            return comm.all_reduce(flat, group).wait()


def _communicate_recoded(
    kind: str, flat: torch.Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    dtype = flat.dtype
    if kind.startswith("sum") and not dtype.is_complex:
        wide = torch.float32 if dtype.is_floating_point else torch.int64
        return _communicate(kind, flat.to(wide), send, receive, group).to(dtype)
    carrier = dtype.to_real() if dtype.is_complex else torch.uint8
    scale = dtype.itemsize // carrier.itemsize
    send, receive = [n * scale for n in send], [n * scale for n in receive]
    # A view as another dtype needs stride 1, which a tensor of one element or none may not have.
    recoded = flat.new_empty(flat.shape).copy_(flat).view(carrier)
    return _communicate(kind, recoded, send, receive, group).view(dtype)


@torch.library.custom_op("shardwise::collective", mutates_args=())
def _collective(
    kind: str, flat: torch.Tensor, send: list[int], receive: list[int], group_name: str
) -> torch.Tensor:
    return _communicate(kind, flat, send, receive, group_named(group_name))


@_collective.register_fake
def _collective_result(
    kind: str, flat: torch.Tensor, send: list[int], receive: list[int], group_name: str
) -> torch.Tensor:
    return flat.new_empty(sum(receive))
