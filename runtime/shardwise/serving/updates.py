"""Writes new rows into a served model's shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.embeddings.batch import check_range, integers
from shardwise.serving.stored import Members, TableShard


def update_rows(graph: nn.Module, table_name: str, ids: Tensor, rows: Tensor) -> None:
    """Replace row `ids[i]` of a table with `rows[i]`, in a traced graph or a served model.

    Either every row is written or, if this raises, none is. Of a repeated id's rows, the last wins.
    """
    shards = _shards_of(graph, table_name)
    height, width = (max(s._corner[d] + s.weight.shape[d] for s in shards) for d in (0, 1))
    ids = integers(f"ids for table {table_name!r}", ids)
    check_range(f"The update to table {table_name!r}", ids, height)
    _check_rows(table_name, rows, [len(ids), width])

    # Unlike no_grad, this may also write to weights that were loaded in inference mode.
    with torch.inference_mode():
        ids, sources = _last_of_each(ids)
        writes = []
        for shard in shards:
            weight, (top, left) = shard.weight, shard._corner
            mine = (ids >= top) & (ids < top + len(weight))
            new = rows[sources[mine].to(rows.device), left : left + weight.shape[1]]
            writes.append((weight, (ids[mine] - top).to(weight.device), new.to(weight)))
        _write_all(writes)


def _write_all(writes: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
    undo = []
    try:
        for weight, index, new in writes:
            undo.append((weight, index, weight.index_select(0, index)))
            weight.index_copy_(0, index, new)
    except BaseException:  # Ctrl-C, or a device out of memory
        for weight, index, old in undo:
            weight.index_copy_(0, index, old)
        raise


def _last_of_each(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ids and where each last occurs, as `index_copy_` picks any of a repeated one."""
    ordered, places = ids.sort(stable=True)
    last = torch.ones_like(ordered, dtype=torch.bool)
    last[:-1] = ordered[:-1] != ordered[1:]
    return ordered[last], places[last]


def _shards_of(graph: nn.Module, table_name: str) -> list[TableShard]:
    ranks: Any = getattr(graph, "ranks", None)
    held: list[Any] = []
    if isinstance(ranks, nn.ModuleList):
        held = [getattr(rank, "tables", None) for rank in ranks]
    if not held or not all(isinstance(tables, Members) for tables in held):
        raise TypeError(
            f"update_rows got a {type(graph).__name__}, which has no served tables. "
            "Pass what trace or shard_for_serving returned."
        )
    shards = [tables[table_name] for tables in held if table_name in tables]
    if not shards:
        names = sorted({name for tables in held for name in tables})
        raise ValueError(f"No table is named {table_name!r}. Use one of {names}.")
    if any(shard.weight.is_meta for shard in shards):
        raise RuntimeError(
            f"Table {table_name!r} is on the meta device, where the update would be lost. "
            "Call load_state_dict(state, assign=True) first."
        )
    return shards


def _check_rows(table_name: str, rows: object, shape: list[int]) -> None:
    what = f"rows for table {table_name!r}"
    if not isinstance(rows, Tensor):
        raise TypeError(f"{what} is a {type(rows).__name__}. Pass a tensor of shape {shape}.")
    if not rows.is_floating_point() or rows.layout != torch.strided or rows.is_meta:
        raise TypeError(
            f"{what} is a {rows.layout} tensor of {rows.dtype} on {rows.device}. "
            "Pass a dense floating-point tensor that holds values."
        )
    if list(rows.shape) != shape:
        raise ValueError(
            f"{what} has shape {list(rows.shape)}. Pass {shape}: one whole row for each id."
        )
