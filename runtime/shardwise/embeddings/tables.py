"""The description of one embedding table."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral

import torch
from torch import Tensor

Init = Callable[[Tensor], object]


@dataclass(frozen=True)
class Table:
    """A `rows` by `dim` table, in which the ids of each of `features` are looked up and pooled.

    `pooling` is "sum" or "mean". The table's gradient is a sparse tensor unless `sparse=False`.
    `init` fills the weight in place, as the functions of `nn.init` do.
    """

    name: str
    _: KW_ONLY
    rows: int
    dim: int
    features: Sequence[str]
    pooling: str = "sum"
    sparse: bool = True
    # Ranks compare their tables' reprs, and a function's has its address.
    init: Init | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _check_name("table", self.name)
        for name in ("rows", "dim"):
            size = positive_int(f"{name} of table {self.name!r}", getattr(self, name))
            object.__setattr__(self, name, size)
        if isinstance(self.features, str) or not isinstance(self.features, Sequence):
            raise TypeError(
                f"Table {self.name!r} got features={self.features!r}, which is not a list of "
                "names. Pass a list, such as features=['clicks']."
            )
        object.__setattr__(self, "features", tuple(self.features))
        if not self.features:
            raise ValueError(f"Table {self.name!r} has no features. Name at least one.")
        for feature in self.features:
            _check_name("feature", feature)
        if self.pooling not in ("sum", "mean"):
            raise ValueError(
                f"Table {self.name!r} got pooling={self.pooling!r}. Pass 'sum' or 'mean'."
            )
        if self.init is not None and not callable(self.init):
            raise TypeError(
                f"Table {self.name!r} got init={self.init!r}. Pass a function that fills the "
                "weight, such as torch.nn.init.xavier_uniform_."
            )


def first_weight(table: Table, device: torch.device | str | None) -> Tensor:
    """The whole table, before any training."""
    if table.init is None:
        return torch.randn(table.rows, table.dim, device=device)
    weight = torch.empty(table.rows, table.dim, device=device)
    if not weight.is_meta:
        initialise(table.name, table.init, weight, weight)
    return weight


def initialise(name: str, init: Init, weight: Tensor, values: Tensor) -> None:
    """Pass `weight` to a table's `init`, and check that it wrote all of `values`, its memory."""
    values.fill_(torch.nan)
    with torch.no_grad():
        init(weight)
    if values.max().isnan():
        raise ValueError(
            f"The init of table {name!r} left elements unset or nan. Fill all of its "
            "argument in place, as in `lambda weight: weight.normal_(std=0.01)`."
        )


def check_tables(tables: Iterable[Table]) -> tuple[Table, ...]:
    """Refuse tables that cannot form one model."""
    if not isinstance(tables, Iterable):
        raise TypeError(f"tables must be a list of Table objects, not {tables!r}.")
    tables = tuple(tables)
    if not tables:
        raise ValueError("tables is empty. Pass at least one Table.")
    for table in tables:
        if not isinstance(table, Table):
            raise TypeError(f"tables must hold only Table objects, not {table!r}.")
    for name, count in Counter(table.name for table in tables).items():
        if count > 1:
            raise ValueError(f"{count} tables are named {name!r}. Give each its own name.")
    for feature, count in Counter(f for table in tables for f in table.features).items():
        if count > 1:
            owners = [table.name for table in tables if feature in table.features]
            raise ValueError(
                f"Feature {feature!r} is listed {count} times, in tables {owners}, but the output "
                "has one entry a feature. List it once."
            )
    return tables


def rows_by_feature(tables: Iterable[Table]) -> dict[str, int]:
    return {feature: table.rows for table in tables for feature in table.features}


def positive_int(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} must be an int, not {value!r}.")
    if int(value) < 1:
        raise ValueError(f"{what} must be at least 1, not {value}.")
    return int(value)


def _check_name(kind: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A {kind}'s name must be a string, not {name!r}.")
    if not name or "." in name:
        raise ValueError(
            f"{name!r} cannot name a {kind}: names are joined by dots into state keys. "
            "Choose a name that is not empty and has no dot."
        )
