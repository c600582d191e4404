"""Decides which part of each table each rank holds. Pure: every rank reaches the same answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwise.embeddings.tables import Table

SHARDINGS = ("table_wise", "row_wise", "column_wise")

# How far above an even share of memory a rank may be before the default plan splits a table.
_SLACK = 1.1


@dataclass(frozen=True)
class Shard:
    """The rectangle of a table that one rank holds, which may be empty."""

    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def corner(self) -> tuple[int, int]:
        return self.rows.start, self.columns.start

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def index(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


@dataclass(frozen=True)
class Layout:
    """One table, and its shard on each rank."""

    table: Table
    sharding: str
    shards: tuple[Shard, ...]

    @property
    def block_size(self) -> int:
        """Under "row_wise", id `i` belongs to rank `i // block_size`."""
        return len(self.shards[0].rows)


def lay_out(
    tables: Sequence[Table], plan: Mapping[str, str] | None, world_size: int
) -> tuple[Layout, ...]:
    """Follow `plan`, and choose for the tables that it leaves out so as to balance memory.

    A whole table costs the least traffic, so tables are split, largest first, only until the
    ranks are about even.
    """
    chosen = _checked(plan, [table.name for table in tables])
    unplanned = [table for table in tables if table.name not in chosen]
    limit = _SLACK * sum(map(_size, tables)) / world_size
    layouts = _place(tables, chosen, world_size)
    for table in sorted(unplanned, key=_size, reverse=True):
        by_rank = zip(*(layout.shards for layout in layouts), strict=True)
        if all(sum(shard.size for shard in shards) <= limit for shards in by_rank):
            break
        by_rows, by_columns = (_split(table, how, world_size)[0].size for how in SHARDINGS[1:])
        chosen[table.name] = "row_wise" if by_rows <= _SLACK * by_columns else "column_wise"
        layouts = _place(tables, chosen, world_size)
    return layouts


def _place(tables: Sequence[Table], plan: Mapping[str, str], world_size: int) -> tuple[Layout, ...]:
    loads = [0] * world_size  # of whole tables
    layouts = []
    for table in tables:
        sharding = plan.get(table.name, "table_wise")
        if sharding == "table_wise":
            owner = loads.index(min(loads))
            loads[owner] += _size(table)
            shards = [Shard(range(0), range(table.dim))] * world_size
            shards[owner] = Shard(range(table.rows), range(table.dim))
        else:
            shards = _split(table, sharding, world_size)
        layouts.append(Layout(table, sharding, tuple(shards)))
    return tuple(layouts)


def _split(table: Table, sharding: str, world_size: int) -> list[Shard]:
    rows, columns = range(table.rows), range(table.dim)
    if sharding == "row_wise":
        return [Shard(chunk, columns) for chunk in _chunks(rows, world_size)]
    return [Shard(rows, chunk) for chunk in _chunks(columns, world_size)]


def _chunks(whole: range, count: int) -> list[range]:
    """As `torch.chunk` splits, with empty chunks to make up the count."""
    size = -(-len(whole) // count)
    return [whole[index * size : (index + 1) * size] for index in range(count)]


def _size(table: Table) -> int:
    return table.rows * table.dim


def _checked(plan: Mapping[str, str] | None, names: list[str]) -> dict[str, str]:
    if plan is None:
        return {}
    if not isinstance(plan, Mapping):
        raise TypeError(
            f"plan is {plan!r}. Pass None, or a dict such as {{{names[0]!r}: 'row_wise'}}."
        )
    if not plan:
        raise ValueError(f"plan is {{}}, which names no table. Name some of {names}, or pass None.")
    for name, sharding in plan.items():
        if name not in names:
            raise ValueError(
                f"plan has {name!r}: {sharding!r}, but no table has that name. Use one of {names}."
            )
        if sharding not in SHARDINGS:
            raise ValueError(
                f"plan has {name!r}: {sharding!r}, which is no way to shard a table. "
                f"Use one of {list(SHARDINGS)}."
            )
    return dict(plan)
