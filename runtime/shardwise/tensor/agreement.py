"""Check a call's arguments so that a mistake on one rank is an error on all of the mesh."""

import zlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardwise import comm
from shardwise.tensor.grid import Grid
from shardwise.tensor.spec import Spec

_FAILED = -1


def agreed_spec(grid: Grid, check: Callable[[], Spec], advice: str) -> Spec:
    """Run `check` on every rank, and return its spec if all have the same.

    When they do, which is nearly always, this costs one tiny all-reduce a mesh dimension.
    """
    team = comm.Team(grid.axes)
    try:
        spec = check()
    except Exception:
        team.bounds(_FAILED)
        with team.all_or_none():
            raise
    summary = f"{spec.dtype} of shape {spec.shape} as {list(spec.placements)}"
    if spec.device.type == "meta":
        summary += " on 'meta'"
    least, most = team.bounds(zlib.crc32(summary.encode()))
    if least == _FAILED:
        with team.all_or_none():
            pass
    if least != most:
        views = "; ".join(f"rank {rank} has {view}" for view, rank in _views(summary, grid))
        raise ValueError(f"Ranks disagree on the whole tensor: {views}. {advice}")
    return spec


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
