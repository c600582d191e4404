"""Gather, reduce and exchange. Sizes count elements, one for each rank of the group.

The route depends on the tensor's device, never on the backend's name, so a program makes the same
calls on every backend that can carry it. CPU tensors travel by gloo, whose own all-gather and
reduce-scatter are several times slower than its all-to-all. Accelerators use the native ones.
None of these functions is differentiable, and every result is new memory, unless `consume=True`
lets a reduction overwrite its input to save some.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from shardwise.comm.pending import Pending

# From this many bytes, the copies that one all-to-all needs cost more than a send to each peer.
_SEND_FROM_BYTES = 1 << 20
# Keeps our messages apart from the program's own, which have tag 0 unless it says otherwise.
_TAG = 0x5357


def all_gather(
    shard: torch.Tensor | Sequence[torch.Tensor],
    sizes: Sequence[int],
    group: dist.ProcessGroup | None = None,
) -> Pending:
    """Give every rank all shards, end to end in rank order. Rank r passes `sizes[r]` elements.

    A shard may come in several parts, which saves the copy that joining them would take.
    """
    _check_count(sizes, group)
    rank = dist.get_rank(group)
    parts = [shard] if isinstance(shard, torch.Tensor) else shard
    _check_numel(sum(part.numel() for part in parts), sizes[rank])
    with torch.no_grad():
        parts = [part.flatten() for part in parts]
        if not parts[0].is_cpu:
            return _gather_padded(parts, sizes, group)
        if sum(sizes) * parts[0].element_size() >= _SEND_FROM_BYTES:
            return _gather_by_sends(parts, sizes, group)
        return _exchange(torch.cat(parts * len(sizes)), [sizes[rank]] * len(sizes), sizes, group)


def reduce_scatter(
    flat: torch.Tensor,
    sizes: Sequence[int],
    group: dist.ProcessGroup | None = None,
    *,
    consume: bool = False,
) -> Pending:
    """Sum `flat` over the ranks, and give rank r the r-th piece, of `sizes[r]` elements."""
    _check_count(sizes, group)
    flat = _flat(flat, sum(sizes))
    ranks, mine = len(sizes), sizes[dist.get_rank(group)]
    if not flat.is_cpu:
        return _reduce_padded(flat, sizes, group, consume)
    if flat.nbytes >= _SEND_FROM_BYTES:
        return _reduce_by_sends(flat, sizes, group)
    received = _exchange(flat, sizes, [mine] * ranks, group)
    return Pending([], lambda: _sum_rows(received.wait().view(ranks, mine)))


def all_reduce(
    flat: torch.Tensor, group: dist.ProcessGroup | None = None, *, consume: bool = False
) -> Pending:
    """Give every rank the sum of `flat` over the ranks."""
    total = _flat(flat, flat.numel())
    total = total if consume else total.clone()
    return Pending([dist.all_reduce(total, group=group, async_op=True)], lambda: total)


def exchange(
    flat: torch.Tensor,
    send_sizes: Sequence[int],
    receive_sizes: Sequence[int],
    group: dist.ProcessGroup | None = None,
) -> Pending:
    """Send the r-th piece of `flat` to rank r, and give what arrives, end to end in rank order."""
    _check_count(send_sizes, group)
    _check_count(receive_sizes, group)
    return _exchange(_flat(flat, sum(send_sizes)), send_sizes, receive_sizes, group)


def _exchange(
    flat: torch.Tensor,
    send_sizes: Sequence[int],
    receive_sizes: Sequence[int],
    group: dist.ProcessGroup | None,
) -> Pending:
    """`exchange`, for arguments that have been checked."""
    received = flat.new_empty(sum(receive_sizes))
    work = dist.all_to_all_single(
        received, flat, list(receive_sizes), list(send_sizes), group=group, async_op=True
    )
    return Pending([work], lambda: received, flat)


def _gather_by_sends(
    parts: list[torch.Tensor], sizes: Sequence[int], group: dist.ProcessGroup | None
) -> Pending:
    whole = parts[0].new_empty(sum(sizes))
    pieces = whole.split(list(sizes))
    mine = torch.cat(parts, out=pieces[dist.get_rank(group)])
    return Pending(
        _swap(dict.fromkeys(range(len(sizes)), mine), dict(enumerate(pieces)), group), lambda: whole
    )


def _reduce_by_sends(
    flat: torch.Tensor, sizes: Sequence[int], group: dist.ProcessGroup | None
) -> Pending:
    rank, pieces = dist.get_rank(group), flat.split(list(sizes))
    incoming = {peer: flat.new_empty(sizes[rank]) for peer in range(len(sizes)) if peer != rank}

    def finish() -> torch.Tensor:
        terms = [*incoming.values(), pieces[rank]]
        total = terms[0] if incoming else terms[0].clone()
        for term in terms[1:]:
            total.add_(term)
        return total

    return Pending(_swap(dict(enumerate(pieces)), incoming, group), finish)


def _swap(
    outgoing: dict[int, torch.Tensor],
    incoming: dict[int, torch.Tensor],
    group: dist.ProcessGroup | None,
) -> list[dist.Work | None]:
    """One message to and from each other rank, unless it would be empty."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    # Each rank starts with a different peer, so that they do not all queue for one.
    peers = [(rank + step) % ranks for step in range(1, ranks)]
    return [
        dist.irecv(incoming[peer], group=group, tag=_TAG, group_src=peer)
        for peer in peers
        if incoming[peer].numel()
    ] + [
        dist.isend(outgoing[peer], group=group, tag=_TAG, group_dst=peer)
        for peer in peers
        if outgoing[peer].numel()
    ]


def _gather_padded(
    parts: list[torch.Tensor], sizes: Sequence[int], group: dist.ProcessGroup | None
) -> Pending:
    rank, width = dist.get_rank(group), max(sizes)
    rows = parts[0].new_empty(len(sizes), width)
    if width == 0:
        return Pending([], rows.flatten)
    # In place, so that the caller's shard need not outlive this call.
    mine = rows[rank]
    torch.cat(parts, out=mine[: sizes[rank]])
    work = _native("all_gather_single", "all_gather_into_tensor")(
        rows.view(-1), mine, group=group, async_op=True
    )
    if min(sizes) == width:
        return Pending([work], rows.flatten)
    return Pending([work], lambda: torch.cat([rows[r, :n] for r, n in enumerate(sizes)]))


def _reduce_padded(
    flat: torch.Tensor, sizes: Sequence[int], group: dist.ProcessGroup | None, consume: bool
) -> Pending:
    rank, width = dist.get_rank(group), max(sizes)
    if width == 0:
        return Pending([], flat.clone)
    if min(sizes) < width:
        flat = torch.cat([_padded(piece, width) for piece in flat.split(list(sizes))])
    total = flat.view(-1, width)[rank] if consume else flat.new_empty(width)
    work = _native("reduce_scatter_single", "reduce_scatter_tensor")(
        total, flat, group=group, async_op=True
    )
    return Pending([work], lambda: total[: sizes[rank]].clone(), flat)


def _native(name: str, older_name: str) -> Callable[..., dist.Work]:
    """Find a collective that torch renamed, and whose older name now warns."""
    function: Callable[..., dist.Work] = getattr(dist, name, None) or getattr(dist, older_name)
    return function


def _padded(piece: torch.Tensor, width: int) -> torch.Tensor:
    missing = width - piece.numel()
    return torch.cat([piece, piece.new_zeros(missing)]) if missing else piece


def _sum_rows(rows: torch.Tensor) -> torch.Tensor:
    # One addition is much faster than a reduction over a dimension of two.
    return rows[0] + rows[1] if len(rows) == 2 else rows.sum(0, dtype=rows.dtype)


def _flat(tensor: torch.Tensor, expected: int) -> torch.Tensor:
    _check_numel(tensor.numel(), expected)
    return tensor.detach().contiguous().view(-1)


def _check_numel(numel: int, expected: int) -> None:
    if numel != expected:
        raise ValueError(f"The sizes call for {expected} elements here, but got {numel}.")


def _check_count(sizes: Sequence[int], group: dist.ProcessGroup | None) -> None:
    ranks = dist.get_world_size(group)
    if len(sizes) != ranks:
        raise ValueError(f"Got {len(sizes)} sizes for a group of {ranks}. Pass one for each rank.")
