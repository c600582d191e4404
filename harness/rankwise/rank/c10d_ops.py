"""Reads the arguments of each `c10d::` dispatcher op as an `Operation`.

Each reader takes the op's positional arguments and returns the boxed group too.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch.distributed as dist

from rankwise.verdict.operation import Op, Operation

Reader = Callable[..., tuple[Any, Operation]]

_REDUCE_OPS = {kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}


def _name(reduce_op: Any) -> str:
    return _REDUCE_OPS[reduce_op.op()]


def _flat(lists: Any) -> list[Any]:
    return list(chain.from_iterable(lists))


def _all_reduce(op: Op) -> Reader:
    return lambda tensors, group, how, *_: (group, Operation(op, tensors, (), _name(how)))


def _gathering(op: Op) -> Reader:
    return lambda outputs, inputs, group, *_: (group, Operation(op, inputs, _flat(outputs)))


def _pairwise(op: Op) -> Reader:
    return lambda outputs, inputs, group, *_: (group, Operation(op, inputs, outputs))


def _barrier(op: Op) -> Reader:
    return lambda _tensor, group, *_: (group, Operation(op))


def _message(op: Op) -> Reader:
    return lambda tensors, group, peer, tag: (group, Operation(op, tensors, peer=peer, tag=tag))


READERS: dict[str, Reader] = {
    "allreduce_": _all_reduce("all_reduce"),
    "allreduce_coalesced_": _all_reduce("all_reduce_coalesced"),
    "allgather_": _gathering("all_gather"),
    "allgather_coalesced_": _gathering("all_gather_coalesced"),
    "allgather_into_tensor_coalesced_": _pairwise("all_gather_into_tensor_coalesced"),
    "alltoall_": _pairwise("all_to_all"),
    "barrier": _barrier("barrier"),
    "monitored_barrier_": _barrier("monitored_barrier"),
    "send": _message("send"),
    "recv_": _message("recv"),
    "recv_any_source_": lambda tensors, group, tag: (group, Operation("recv", tensors, tag=tag)),
    "_allgather_base_": lambda output, input_, group, *_: (
        group,
        Operation("all_gather_into_tensor", [input_], [output]),
    ),
    "_reduce_scatter_base_": lambda output, input_, group, how, *_: (
        group,
        Operation("reduce_scatter_tensor", [input_], [output], _name(how)),
    ),
    "reduce_scatter_": lambda outputs, inputs, group, how, *_: (
        group,
        Operation("reduce_scatter", _flat(inputs), outputs, _name(how)),
    ),
    "reduce_scatter_tensor_coalesced_": lambda outputs, inputs, group, how, *_: (
        group,
        Operation("reduce_scatter_tensor_coalesced", inputs, outputs, _name(how)),
    ),
    "alltoall_base_": lambda output, input_, group, receives, sends, *_: (
        group,
        Operation(
            "all_to_all_single", [input_], [output], input_splits=sends, output_splits=receives
        ),
    ),
    "broadcast_": lambda tensors, group, root, *_: (
        group,
        Operation("broadcast", tensors, root=root),
    ),
    "reduce_": lambda tensors, group, how, root, *_: (
        group,
        Operation("reduce", tensors, (), _name(how), root),
    ),
    "gather_": lambda outputs, inputs, group, root, *_: (
        group,
        Operation("gather", inputs, _flat(outputs), root=root),
    ),
    "scatter_": lambda outputs, inputs, group, root, *_: (
        group,
        Operation("scatter", _flat(inputs), outputs, root=root),
    ),
}
