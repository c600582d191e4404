"""State dicts as the unsharded model would have them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise import comm
from shardwise.state.entries import check_fits, checked_together, full_shape, group_of, local_part
from shardwise.state.layout import Layout, layout_of


def full_state_dict(module: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Return a copy of the unsharded model's state dict, on the CPU. Every rank must call this.

    With `rank0_only`, the other ranks get an empty dict. Buffers are the calling rank's own.
    """
    group = group_of(module)
    keep = not (rank0_only and dist.is_initialized() and dist.get_rank(group) != 0)
    state = module.state_dict(keep_vars=True)
    copies: dict[torch.Tensor, torch.Tensor | None] = {}  # so that tied weights stay tied
    for key, entry in state.items():
        if not isinstance(entry, torch.Tensor):
            state[key] = copy.deepcopy(entry)
            continue
        if entry not in copies:
            if (layout := layout_of(entry)) is None:
                copies[entry] = entry.detach().to("cpu", copy=True) if keep else None
            else:
                copies[entry] = _assemble(entry.detach(), layout, rank0_only)
        state[key] = copies[entry]
    return state if keep else {}


def load_full_state_dict(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load an unsharded state dict. Every rank must call this.

    Each passes the whole state, or rank 0 does and all the others pass an empty dict. If it does
    not fit on some rank, every rank raises and nothing is loaded.
    """
    group = group_of(module)
    entries = module.state_dict(keep_vars=True)
    from_rank0 = dist.is_initialized() and _only_rank0_has(state, group)
    with checked_together(group):
        if not from_rank0 or dist.get_rank(group) == 0:
            check_fits(state, entries)
    for key, entry in entries.items():
        sharded = isinstance(entry, torch.Tensor) and layout_of(entry) is not None
        if not from_rank0:
            entries[key] = local_part(state[key], entry) if sharded else state[key]
        elif sharded:
            # A copy, so that only one whole tensor is alive at a time.
            entries[key] = local_part(_broadcast(state.get(key), entry, group), entry).clone()
        else:
            boxed = [state.get(key)]
            dist.broadcast_object_list(boxed, group=group, group_src=0)
            entries[key] = boxed[0]
    module.load_state_dict(entries)


def _assemble(local: torch.Tensor, layout: Layout, rank0_only: bool) -> torch.Tensor | None:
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
    pieces = flat.split(widths)
    for source, box in sources.items():
        box.of(whole).copy_(pieces[source].view(local.dtype).view(box.sizes))
    return whole


def _only_rank0_has(state: object, group: dist.ProcessGroup | None) -> bool:
    empty = isinstance(state, Mapping) and not state
    vote = int(dist.get_rank(group) != 0 and not empty)
    votes = torch.tensor([vote], device=comm.transport_device(group))
    return not comm.all_reduce(votes, group).wait().item() and dist.get_world_size(group) > 1


def _broadcast(
    value: torch.Tensor | None, entry: torch.Tensor, group: dist.ProcessGroup | None
) -> torch.Tensor:
    whole = torch.empty(full_shape(entry), dtype=entry.dtype, device=comm.transport_device(group))
    if value is not None:
        whole.copy_(value.detach())
    if whole.numel():
        dist.broadcast(whole.view(-1).view(torch.uint8), group=group, group_src=0)
    return whole
