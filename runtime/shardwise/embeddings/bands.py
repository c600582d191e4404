"""Runs a table's `init` on a few rows, while it sees the shape of the whole table.

Xavier's scale depends on the number of rows, so the band itself would give other values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.embeddings.tables import Table, initialise
from shardwise.tensor import torch_private
from shardwise.tensor.rules import elementwise, factories
from shardwise.tensor.rules.call import substitute
from shardwise.tensor.torch_private import Op

aten = torch.ops.aten

_SAME_SHAPE = (*factories.like.ops, aten.alias.default, aten.detach.default)
# `trunc_normal_` draws again for as long as any value is out of bounds.
_LOOP_CONDITIONS = (aten.any.default, aten.all.default)


class Band(Tensor):
    """Has the shape of a whole table, and the values of some of its rows."""

    _rows: Tensor
    _table: Table
    _generator: torch.Generator

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def of(rows: Tensor, table: Table, generator: torch.Generator) -> "Band":
        shape = (table.rows, table.dim)
        band = torch_private.make_wrapper(Band, shape, dtype=rows.dtype, device=rows.device)
        band._rows, band._table, band._generator = rows, table, generator
        return band

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors_in([*args, *kwargs.values()])
        band = next(tensor for tensor in tensors if isinstance(tensor, Band))
        if not _works_on_rows(op, tensors):
            raise ValueError(
                f"The init of table {band._table.name!r} calls {op}, but a table on the meta "
                "device is drawn a few rows at a time. Use only random fills and element-wise "
                "ops, with no other tensor, or else build the EmbeddingBags on the CPU."
            )
        rows = [tensor._rows if isinstance(tensor, Band) else tensor for tensor in tensors]
        args, kwargs = substitute(args, kwargs, rows)
        result = _compute(op, args, kwargs, band._generator)
        return result if op in _LOOP_CONDITIONS else Band.of(result, band._table, band._generator)


def draw_band(table: Table, height: int, generator: torch.Generator) -> Tensor:
    """`height` rows of the table, on the CPU. All that is random in them comes from `generator`."""
    if table.init is None:
        return torch.randn(height, table.dim, generator=generator, device="cpu")
    rows = torch.empty(height, table.dim, device="cpu")
    initialise(table.name, table.init, Band.of(rows, table, generator), rows)
    return rows


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors


def _works_on_rows(op: Op, tensors: Sequence[Tensor]) -> bool:
    if any(tensor.dim() and not isinstance(tensor, Band) for tensor in tensors):
        return False
    return (
        elementwise.covers(op)
        or op in factories.random_fill.ops
        or op in (aten.rand_like.default, aten.randn_like.default)
        or op in _SAME_SHAPE
        or op in _LOOP_CONDITIONS
    )


def _compute(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], generator: torch.Generator
) -> Any:
    # Any other generator would be in one state on all ranks, and so repeat rows.
    if op in factories.random_fill.ops:
        return op(*args, **kwargs | {"generator": generator})
    if op is aten.rand_like.default:
        return torch.empty_like(*args, **kwargs).uniform_(generator=generator)
    if op is aten.randn_like.default:
        return torch.empty_like(*args, **kwargs).normal_(generator=generator)
    return op(*args, **kwargs)
