"""Check a call's arguments so that a mistake on one rank is an error on all of the mesh."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwise import comm
from shardwise.tensor.grid import Grid
from shardwise.tensor.spec import Spec

_FAILED = -1


def agreed_spec(grid: Grid, check: Callable[[], Spec], advice: str) -> Spec:
    """Run `check` on every rank, and return its spec if all have the same.

    When they do, which is nearly always, this costs one tiny all-reduce a mesh dimension.
    """
    try:
        spec = check()
    except Exception:
        _digests(_FAILED, grid)
        with all_or_none(grid.axes):
            raise
    summary = f"{spec.dtype} of shape {spec.shape} as {list(spec.placements)}"
    least, most = _digests(zlib.crc32(summary.encode()), grid)
    if least == _FAILED:
        with all_or_none(grid.axes):
            pass
    if least != most:
        views = "; ".join(f"rank {rank} has {view}" for view, rank in _views(summary, grid))
        raise ValueError(f"Ranks disagree on the whole tensor: {views}. {advice}")
    return spec


def _digests(digest: int, grid: Grid) -> tuple[int, int]:
    """The least and the greatest over the mesh."""
    bounds = torch.tensor([digest, -digest], device=comm.transport_device(grid.axes[0].group))
    for axis in grid.axes:
        dist.all_reduce(bounds, dist.ReduceOp.MIN, group=axis.group)
    least, negated = bounds.tolist()
    return least, -negated


@contextlib.contextmanager
def all_or_none(axes: Sequence[comm.Axis]) -> Iterator[None]:
    """If the body raises on one rank, raise on all that `axes` lead to from there."""
    # What one mesh dimension has spread along a row, the next spreads down the columns.
    with contextlib.ExitStack() as stack:
        for axis in axes:
            stack.enter_context(comm.all_or_none(axis.group))
        yield


def _views(summary: str, grid: Grid) -> list[tuple[str, int]]:
    """Each summary on the mesh, with the first rank that has it."""
    seen = [(dist.get_rank(), summary)]
    for axis in grid.axes:
        gathered: list[Any] = [None] * axis.size
        dist.all_gather_object(gathered, seen, group=axis.group)
        seen = [entry for entries in gathered for entry in entries]
    first: dict[str, int] = {}
    for rank, view in sorted(seen):
        first.setdefault(view, rank)
    return list(first.items())
