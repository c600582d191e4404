"""What this rank holds of a parameter or buffer, whichever way it is sharded.

An *owner* is a `ShardedTensor`, a plain tensor with a layout, or a plain tensor that every rank
holds whole. Its gradient and its optimiser's state are tensors *like* it.
"""

import dataclasses
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shardwise import comm
from shardwise.state.layout import Box, Layout, layout_of
from shardwise.tensor import ShardedTensor, pieces
from shardwise.tensor.placements import reduced
from shardwise.tensor.spec import Spec


@dataclass(frozen=True)
class Part:
    """One rank's part of a whole tensor."""

    shape: tuple[int, ...]  # of the whole
    box: Box | None  # None if the rank holds no element
    is_source: bool  # it is the first rank to hold this box, and so the one to save or count it


def part_of(owner: torch.Tensor, team: comm.Team) -> Part:
    """`team` has the ranks that hold an owner that nothing has sharded."""
    layout = layout_of(owner)
    if isinstance(owner, ShardedTensor):
        spec = pieces.spec_of(owner)
        part = Part(
            spec.shape, Box(spec.local_offsets(), spec.local_shape()), pieces.is_first_holder(spec)
        )
    elif layout is not None:
        part = Part(layout.shape, layout.box, layout.is_source)
    else:
        shape = tuple(owner.shape)
        part = Part(shape, Box((0,) * len(shape), shape), team.rank == 0)
    if part.box is None or not part.box.numel:
        return dataclasses.replace(part, box=None, is_source=False)
    return part


def holders(owner: torch.Tensor) -> comm.Team | None:
    """The ranks that share the owner, or None if nothing has sharded it."""
    if isinstance(owner, ShardedTensor):
        return comm.Team(pieces.spec_of(owner).grid.axes).simplified()
    layout = layout_of(owner)
    return None if layout is None else comm.Team.of(layout.group)


def is_sharded(entry: object) -> bool:
    if not isinstance(entry, torch.Tensor):
        return False
    return isinstance(entry, ShardedTensor) or layout_of(entry) is not None


def full_shape(owner: torch.Tensor) -> tuple[int, ...]:
    layout = layout_of(owner)
    if layout is None or isinstance(owner, ShardedTensor):
        return tuple(owner.shape)
    return layout.shape


def values_of(tensor: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """This rank's values of a tensor like the owner, as a plain one. It may communicate."""
    if isinstance(owner, ShardedTensor):
        return pieces.piece_under(tensor.detach(), _summed(owner))
    return pieces.whole_of(tensor.detach())


def like(owner: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The tensor like the owner that has this rank's `values`."""
    if not isinstance(owner, ShardedTensor):
        return values.reshape(owner.shape)
    spec = _summed(owner)
    return pieces.joined(spec.laid_out(values.reshape(spec.local_shape()), copy=False), spec)


def cut(whole: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """The tensor like the owner that has the values of `whole`, whose memory it may share."""
    if not is_sharded(owner):
        return whole
    box = part_of(owner, comm.Team(())).box
    return like(owner, whole.new_empty(0) if box is None else box.of(whole.detach()))


def assemble(owner: torch.Tensor, *, keep: bool, rank0_only: bool) -> torch.Tensor | None:
    """A copy of the whole tensor on the CPU, or None. Every rank that shares it must call this.

    With `rank0_only`, only the first rank of a layout's group gets it.
    """
    layout = layout_of(owner)
    if layout is not None and not isinstance(owner, ShardedTensor):
        return _assemble_boxes(owner.detach(), layout, rank0_only)
    whole = pieces.whole_of(owner).detach()
    return whole.to("cpu", copy=True) if keep else None


def _summed(owner: ShardedTensor) -> Spec:
    spec = pieces.spec_of(owner)
    return spec.copied(reduced(spec.placements))


def _assemble_boxes(local: torch.Tensor, layout: Layout, rank0_only: bool) -> torch.Tensor | None:
    rank, ranks = dist.get_rank(layout.group), len(layout.boxes)
    sources = layout.sources()
    sizes = [sources[r].numel if r in sources else 0 for r in range(ranks)]
    # As bytes, since backends do not know every dtype.
    widths = [size * local.element_size() for size in sizes]
    mine = local.reshape(-1)[: sizes[rank]].to(comm.transport_device(layout.group))
    mine = mine.contiguous().view(torch.uint8) if sizes[rank] else mine.new_empty(0).byte()
    if rank0_only:
        send, receive = [widths[rank]] + [0] * (ranks - 1), widths if rank == 0 else [0] * ranks
        flat = comm.exchange(mine, send, receive, layout.group).wait()
        if rank != 0:
            return None
    else:
        flat = comm.all_gather(mine, widths, layout.group).wait()
    whole = torch.empty(layout.shape, dtype=local.dtype, device="cpu")
    arrived = flat.split(widths)
    for source, box in sources.items():
        box.of(whole).copy_(arrived[source].view(local.dtype).view(box.sizes))
    return whole
