"""The table of `c10d::` operators, and how each one's arguments are read as an `Operation`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise.dispatch import internals
from rankwise.verdict.operation import Op, Operation

_REDUCE_OPS = {kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}


class Row(NamedTuple):
    """An operator's op, and the parameter that holds each other field of its `Operation`."""

    op: Op
    inputs: str | None = None
    outputs: str | None = None
    reduce_op: str | None = None
    root: str | None = None
    peer: str | None = None
    tag: str | None = None
    input_splits: str | None = None
    output_splits: str | None = None


TABLE: Mapping[str, Row] = {
    "_allgather_base_": Row("all_gather_into_tensor", "input_tensor", "output_tensor"),
    "_reduce_scatter_base_": Row(
        "reduce_scatter_tensor", "input_tensor", "output_tensor", "reduce_op"
    ),
    "allgather_": Row("all_gather", "input_tensors", "output_tensors"),
    "allgather_coalesced_": Row("all_gather_coalesced", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": Row(
        "all_gather_into_tensor_coalesced", "inputs", "outputs"
    ),
    "allreduce_": Row("all_reduce", "tensors", reduce_op="reduce_op"),
    "allreduce_coalesced_": Row("all_reduce_coalesced", "tensors", reduce_op="reduce_op"),
    "alltoall_": Row("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": Row(
        "all_to_all_single",
        "input",
        "output",
        input_splits="input_split_sizes",
        output_splits="output_split_sizes",
    ),
    "barrier": Row("barrier"),
    "broadcast_": Row("broadcast", "tensors", root="root_rank"),
    "gather_": Row("gather", "input_tensors", "output_tensors", root="root_rank"),
    "gather_into_tensor_": Row(
        "gather_into_tensor", "input_tensor", "output_tensor", root="root_rank"
    ),
    "monitored_barrier_": Row("monitored_barrier"),
    "recv_": Row("recv", "tensors", peer="src", tag="tag"),
    "recv_any_source_": Row("recv", "tensors", tag="tag"),
    "reduce_": Row("reduce", "tensors", reduce_op="reduce_op", root="root_rank"),
    "reduce_scatter_": Row("reduce_scatter", "input_tensors", "output_tensors", "reduce_op"),
    "reduce_scatter_tensor_coalesced_": Row(
        "reduce_scatter_tensor_coalesced", "inputs", "outputs", "reduce_op"
    ),
    "scatter_": Row("scatter", "input_tensors", "output_tensors", root="root_rank"),
    "send": Row("send", "tensors", peer="dst", tag="tag"),
}

_UNKNOWN = Row("unknown")

_Reader = Callable[[Any], Any]
# By a parameter's type. An `Operation` has its tensors in flat lists.
_READERS: Mapping[str, _Reader] = {
    "Tensor": lambda tensor: [tensor],
    "List[List[Tensor]]": lambda lists: list(chain.from_iterable(lists)),
}


class Operator:
    """One operator of the installed torch that takes a process group."""

    def __init__(self, overload: internals.Overload, row: Row) -> None:
        self.overload = overload
        self.name = overload.name()
        self.redispatch = internals.redispatcher(overload)
        parameters = internals.parameters_of(overload)
        self.positions = {name: position for position, name in enumerate(parameters)}
        self.group_position = next(
            self.positions[name] for name, kind in parameters.items() if _is_group(kind)
        )
        results = internals.results_of(overload)
        self.returns_work = bool(results) and results[-1].endswith("c10d.Work")
        self.returns_tensors = len(results) == 2  # its first argument, before the work
        self._defaults = list(Operation(row.op))
        # For each field that it fills: the field's index, the argument's, and how to read that.
        self._sources: list[tuple[int, int, _Reader | None]] = []
        for field, parameter in zip(Row._fields[1:], row[1:], strict=True):
            if parameter is None:
                continue
            if parameter not in parameters:
                raise AttributeError(f"{self.name} has no parameter {parameter!r}")
            reader = (
                _name_reduce_op if field == "reduce_op" else _READERS.get(parameters[parameter])
            )
            self._sources.append(
                (Operation._fields.index(field), self.positions[parameter], reader)
            )

    def read(self, args: Sequence[Any]) -> Operation:
        fields = self._defaults.copy()
        for index, position, reader in self._sources:
            fields[index] = reader(args[position]) if reader else args[position]
        return Operation._make(fields)


@functools.cache
def find_operators(namespace: str = "c10d") -> Mapping[str, Operator]:
    """Return each operator that takes a group. One that the table lacks has the op "unknown"."""
    operators = {}
    for name in internals.operator_names(namespace):
        packet, _, variant = name.partition(".")
        overload = getattr(getattr(getattr(torch.ops, namespace), packet), variant or "default")
        if any(map(_is_group, internals.parameters_of(overload).values())):
            operators[name] = Operator(overload, TABLE.get(name, _UNKNOWN))
    return operators


def _name_reduce_op(box: object) -> str:
    return _REDUCE_OPS[internals.reduce_op_in(box)]


def _is_group(kind: str) -> bool:
    return kind.endswith("c10d.ProcessGroup")
