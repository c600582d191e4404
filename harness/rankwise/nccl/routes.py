"""Every call as bytes that this rank gives to each peer, and bytes that it takes from each.

Arrays stand for the tensors' memory, so that any thread can move it, unseen by torch.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from rankwise.devices import virtual
from rankwise.devices.virtual.internals import unobserved
from rankwise.nccl.checks import Tensors, are_even, tensors_of
from rankwise.verdict.operation import Operation

Array = np.ndarray[Any, Any]
Parts = Mapping[int, Sequence[Array]]  # by peer

_COMBINE: Mapping[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


class Channel(IntEnum):
    """Pieces pair first in, first out, on each channel from one rank to another."""

    COLLECTIVE = 0
    MESSAGE = 1
    READY = 2  # a receive's word to its sender, so that no send is buffered


@dataclass(frozen=True)
class Reduction:
    """NCCL's arithmetic. It scales each term before the sum, but for a mean of integers."""

    op: str
    dtypes: Sequence[torch.dtype]  # of each array of a piece
    size: int
    factor: float  # this rank's own, in a PREMUL_SUM

    def scale(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if self.op not in ("AVG", "PREMUL_SUM"):
            return arrays
        factor = 1 / self.size if self.op == "AVG" else self.factor
        with unobserved():
            return [
                _as_tensor(array, dtype).mul_(factor).view(torch.uint8).numpy()
                if dtype.is_floating_point and array.size
                else array
                for array, dtype in zip(arrays, self.dtypes, strict=False)
            ]

    def combine(self, index: int, values: Sequence[Array]) -> Array:
        """Go in rank order, so that every rank gets the same bits."""
        dtype = self.dtypes[index]
        with unobserved():
            terms = (_as_tensor(value, dtype) for value in values)
            total = functools.reduce(_COMBINE.get(self.op, torch.add), terms)
            if self.op == "AVG" and not dtype.is_floating_point:
                total = total.div(self.size, rounding_mode="trunc")
            return total.view(torch.uint8).numpy()


@dataclass(frozen=True)
class Route:
    """One call. It is over when a piece has gone to each peer, and one has come from each."""

    terms: str  # what the peers must agree on, besides the number of bytes
    gives: Parts
    takes: Parts
    reads: Tensors
    writes: Tensors
    gives_on: Channel = Channel.COLLECTIVE
    takes_on: Channel = Channel.COLLECTIVE
    stacked: Sequence[Array] = field(default=(), kw_only=True)  # gets each peer's piece as well
    # With this, every peer's piece is for the same arrays, which get their reduction.
    reduction: Reduction | None = None
    is_staged: bool = False  # torch copies its list, so NCCL is given a buffer of its own

    def pieces(self) -> dict[int, bytes]:
        """Read what goes to each peer."""
        read: dict[int, bytes] = {}  # most collectives give all peers the same
        for arrays in self.gives.values():
            if id(arrays) not in read:
                scaled = self.reduction.scale(arrays) if self.reduction else arrays
                read[id(arrays)] = b"".join(array.tobytes() for array in scaled)
        return {peer: read[id(arrays)] for peer, arrays in self.gives.items()}

    def expects(self, peer: int) -> int:
        return sum(array.nbytes for array in self.takes[peer])

    def deliver(self, pieces: Mapping[int, bytes | bytearray]) -> None:
        """Write the result, from a piece of each peer."""
        values = {peer: _cut(pieces[peer], self.takes[peer]) for peer in self.takes}
        for peer, row in enumerate(self.stacked):
            _fill(row, values[peer][0])
        if self.reduction is None:
            for peer, targets in self.takes.items():
                for target, value in zip(targets, values[peer], strict=True):
                    _fill(target, value)
            return
        for index, target in enumerate(self.takes[0]):
            if target.size:
                terms = [each[index] for each in values.values()]
                _fill(target, self.reduction.combine(index, terms))


def reads_and_writes(operation: Operation, rank: int) -> tuple[Tensors, Tensors]:
    """The tensors that a call only reads on this rank, and those that it writes."""
    op, is_root = operation.op, rank == operation.root
    inputs, outputs = tensors_of(operation)
    in_place = op in ("all_reduce", "all_reduce_coalesced", "recv")
    if in_place or op == ("reduce" if is_root else "broadcast"):
        return (), inputs
    if op == "gather_into_tensor" and not is_root:
        return inputs, ()
    return inputs, outputs


def route_of(operation: Operation, rank: int, size: int, factor: float = 1.0) -> Route:
    """`operation` has passed the checks. `factor` is that of a PREMUL_SUM."""
    op, root = operation.op, operation.root
    inputs, outputs = tensors_of(operation)
    terms = f"{op} {operation.reduce_op or ''} of {_dtype_of([*inputs, *outputs])}"
    if op in ("send", "recv"):
        return _message(operation)

    def to_all(arrays: Sequence[Array]) -> Parts:
        return dict.fromkeys(range(size), arrays)

    def to_root(arrays: Sequence[Array]) -> Parts:
        return {**nothing, root or 0: arrays}

    def one_each(arrays: Sequence[Array]) -> Parts:
        return {peer: [array] for peer, array in enumerate(arrays)} or nothing

    def shares(wholes: Tensors) -> Parts:
        split = [np.split(_raw(whole), size) for whole in wholes]
        return {peer: [parts[peer] for parts in split] for peer in range(size)}

    nothing = to_all([])
    reads, writes = reads_and_writes(operation, rank)
    listed = {"all_gather": outputs, "reduce_scatter": inputs}.get(op)
    is_staged = listed is not None and are_even(listed)
    if op == "barrier":
        gives = takes = nothing
    elif op in ("all_reduce", "all_reduce_coalesced"):
        gives = takes = to_all(_all_raw(inputs))
    elif op == "broadcast":
        gives, takes = {**to_all(_all_raw(inputs)), rank: []}, nothing
        if rank != root:
            gives, takes = nothing, to_root(_all_raw(inputs))
    elif op == "reduce":
        gives, takes = to_root(_all_raw(inputs)), nothing
        if rank == root:
            takes = to_all(_all_raw(inputs))
    elif op == "all_gather":
        view = _in_order if is_staged else _raw
        gives, takes = to_all([view(inputs[0])]), one_each(list(map(view, outputs)))
    elif op == "reduce_scatter":
        view = _in_order if is_staged else _raw
        gives, takes = one_each(list(map(view, inputs))), to_all([view(outputs[0])])
    elif op.startswith("all_gather_into_tensor"):
        gives, takes = to_all(_all_raw(inputs)), shares(outputs)
    elif op.startswith("reduce_scatter_tensor"):
        gives, takes = shares(inputs), to_all(_all_raw(outputs))
    elif op == "gather":
        view = _in_order if rank == root else _raw  # the root copies its own part properly
        targets = [view(each) if peer == rank else _raw(each) for peer, each in enumerate(outputs)]
        gives, takes = to_root([view(inputs[0])]), one_each(targets)
    elif op == "gather_into_tensor":
        gives, takes = to_root(_all_raw(inputs)), shares(writes)
    elif op == "scatter":
        gives, takes = one_each(_all_raw(inputs)), to_root(_all_raw(outputs))
    elif op == "all_to_all":
        gives, takes = one_each(_all_raw(inputs)), one_each(_all_raw(outputs))
        terms = op
    else:
        gives = one_each(_rows(inputs[0], operation.input_splits, size))
        takes = one_each(_rows(outputs[0], operation.output_splits, size))
    if root is not None:
        terms += f" with root {root}"
    reduction = None
    if operation.reduce_op:
        dtypes = [tensor.dtype.to_real() for tensor in inputs]
        reduction = Reduction(operation.reduce_op, dtypes, size, factor)
    terms = " ".join(terms.split())
    return Route(terms, gives, takes, reads, writes, reduction=reduction, is_staged=is_staged)


def _message(operation: Operation) -> Route:
    tensors, _ = tensors_of(operation)
    peer = operation.peer or 0
    terms = f"a message of {_dtype_of(tensors)}[{tensors[0].numel()}]"
    data, word = {peer: _all_raw(tensors)}, {peer: ()}
    if operation.op == "send":
        return Route(terms, data, word, tensors, (), Channel.MESSAGE, Channel.READY)
    return Route(terms, word, data, (), tensors, Channel.READY, Channel.MESSAGE)


def also_into(route: Route, stacked: torch.Tensor) -> Route:
    """An even `all_gather` that also fills one tensor, which has a row for each rank."""
    rows = np.split(_raw(stacked), len(stacked))
    return replace(route, writes=[*route.writes, stacked], stacked=rows)


def _dtype_of(tensors: Tensors) -> str:
    return str(tensors[0].dtype).removeprefix("torch.") if tensors else "nothing"


class _Memory:
    """Describes a tensor's bytes to numpy, and keeps them valid."""

    def __init__(self, tensor: torch.Tensor, as_it_lies: bool) -> None:
        self._view = view = virtual.host_view(tensor)
        size = view.element_size()
        strides = tuple(stride * size for stride in view.stride())
        self.__array_interface__ = {
            "data": (view.data_ptr(), False),
            "shape": (view.numel(),) if as_it_lies else tuple(view.shape),
            "strides": None if as_it_lies else strides,
            "typestr": f"|V{size}",
            "version": 3,
        }


def _raw(tensor: torch.Tensor) -> Array:
    """A dense tensor's elements, in the order in which they lie in memory."""
    return np.asarray(_Memory(tensor, as_it_lies=True)) if tensor.numel() else np.empty(0, "V1")


def _all_raw(tensors: Tensors) -> list[Array]:
    return list(map(_raw, tensors))


def _in_order(tensor: torch.Tensor) -> Array:
    """Its elements by index, whatever its strides."""
    return _raw(tensor) if tensor.is_contiguous() else np.asarray(_Memory(tensor, as_it_lies=False))


def _rows(tensor: torch.Tensor, splits: Sequence[int], size: int) -> list[Array]:
    if not splits:
        return np.split(_raw(tensor), size)
    ends = itertools.accumulate(rows * tensor.shape[1:].numel() for rows in splits[:-1])
    return np.split(_raw(tensor), list(ends))


def _cut(piece: bytes | bytearray, targets: Sequence[Array]) -> list[Array]:
    ends = itertools.accumulate(target.nbytes for target in targets[:-1])
    return np.split(np.frombuffer(piece, np.uint8), list(ends)) if targets else []


def _fill(target: Array, value: Array) -> None:
    if target.size:
        target[...] = value.view(target.dtype).reshape(target.shape)


def _as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A copy."""
    return torch.from_numpy(array.flatten().view(np.uint8)).view(dtype)
