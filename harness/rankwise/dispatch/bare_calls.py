"""Passes the calls on a `ProcessGroupGloo` through the hooks.

A test may build such a backend itself, or take it out of a group. Its methods go straight to gloo,
and never reach the dispatcher.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from rankwise.dispatch import calls, internals
from rankwise.patching import patch
from rankwise.verdict.operation import Op, Operation

_IN_PLACE = ("inputs",)
_INTO = ("outputs", "inputs")

# Each method's op, and the fields of `Operation` that its first arguments fill.
_METHODS: Mapping[str, tuple[Op, tuple[str, ...]]] = {
    "_allgather_base": ("all_gather_into_tensor", _INTO),
    "_reduce_scatter_base": ("reduce_scatter_tensor", _INTO),
    "all_gather_single": ("all_gather_into_tensor", _INTO),
    "all_to_all_single": ("all_to_all_single", (*_INTO, "output_splits", "input_splits")),
    "allgather": ("all_gather", _INTO),
    "allgather_coalesced": ("all_gather_coalesced", _INTO),
    "allreduce": ("all_reduce", _IN_PLACE),
    "allreduce_coalesced": ("all_reduce_coalesced", _IN_PLACE),
    "alltoall": ("all_to_all", _INTO),
    "alltoall_base": ("all_to_all_single", (*_INTO, "output_splits", "input_splits")),
    "barrier": ("barrier", ()),
    "broadcast": ("broadcast", _IN_PLACE),
    "gather": ("gather", _INTO),
    "monitored_barrier": ("monitored_barrier", ()),
    "recv": ("recv", (*_IN_PLACE, "peer", "tag")),
    "recv_anysource": ("recv", (*_IN_PLACE, "tag")),
    "reduce": ("reduce", _IN_PLACE),
    "reduce_scatter": ("reduce_scatter", _INTO),
    "reduce_scatter_single": ("reduce_scatter_tensor", _INTO),
    "scatter": ("scatter", _INTO),
    "send": ("send", (*_IN_PLACE, "peer", "tag")),
}
# The overloads name their parameters in several ways. The first start that fits a keyword counts.
_KEYWORDS = {
    "output_split": "output_splits",
    "input_split": "input_splits",
    "output": "outputs",
    "input": "inputs",
    "tensor": "inputs",
    "dst": "peer",
    "src": "peer",
    "tag": "tag",
}
_ROOTED = ("broadcast", "gather", "reduce", "scatter")


class BareCall(calls.Call):
    """A call to a method of a backend."""

    def __init__(
        self,
        name: str,
        backend: Any,
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        method: Callable[..., dist.Work | None],
        caller: FrameType | None,
    ) -> None:
        self.name, self.group, self.caller = name, backend, caller
        args, kwargs = arguments
        self._launch = functools.partial(method, backend, *args, **kwargs)
        op, leading = _METHODS[name]
        fields = dict(zip(leading, args, strict=False))
        others = list(args[len(leading) :])
        for keyword, value in kwargs.items():
            field = next((_KEYWORDS[start] for start in _KEYWORDS if keyword.startswith(start)), "")
            if field:
                fields[field] = value
            else:
                others.append(value)
        for side in ("inputs", "outputs"):
            fields[side] = _flatten(fields.get(side, []))
        if op in _ROOTED:
            fields["root"] = _among(others, "rootRank", int, default=0)
        if "reduce" in op:
            kinds = (dist.ReduceOp, dist.ReduceOp.RedOpType)
            reduce_op = _among(others, "reduceOp", kinds, default=dist.ReduceOp.SUM)
            fields["reduce_op"] = getattr(reduce_op, "op", reduce_op).name
        self.operation = Operation(op, **fields)
        self._timeout = _among(others, "timeout", timedelta, default=None)

    def argument(self, name: str, default: Any) -> Any:
        if name == "timeout" and self._timeout is not None:
            return self._timeout // timedelta(milliseconds=1)
        return default

    def launch(self) -> dist.Work | None:
        return self._launch()


@functools.cache
def intercept() -> None:
    for name in _METHODS:
        if hasattr(dist.ProcessGroupGloo, name):  # some are the new names of others
            reason = "its calls do not pass the dispatcher"
            patch(dist.ProcessGroupGloo, name, _hooked(name), reason=reason)


def _hooked(name: str) -> Callable[..., dist.Work | None]:
    original: Callable[..., dist.Work | None] = getattr(dist.ProcessGroupGloo, name)

    @internals.untraced
    @functools.wraps(original)
    def method(backend: object, *args: Any, **kwargs: Any) -> dist.Work | None:
        call = BareCall(name, backend, (args, kwargs), original, sys._getframe().f_back)
        tensors = (*call.operation.inputs, *call.operation.outputs)
        if all(isinstance(each, torch.Tensor) for each in tensors):
            return calls.run(call)
        return call.launch()  # for torch to refuse

    return method


def _flatten(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return [each for part in value for each in _flatten(part)]
    return [value]


def _among(values: Sequence[Any], option: str, kind: type | tuple[type, ...], default: Any) -> Any:
    """Find a setting that is given by itself, or as a field of an options object."""
    for value in values:
        if isinstance(value, kind):
            return value
        if hasattr(value, option):
            return getattr(value, option)
    return default
