"""The process group of thread ranks.

Calls take torch's own route to the `c10d` operators, and are caught there. That is the one place
that Python, DDP's reducer and functional collectives all pass, and it leaves dispatch modes such
as CommDebugMode seeing what they see on gloo.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise.fake import internals
from rankwise.fake.member import Batch, Member, ThreadWork
from rankwise.verdict.operation import Op, Operation

BACKEND = "threads"

_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

# Each operator's op, and the names of the arguments that hold its inputs and its outputs.
_OPERATORS: dict[str, tuple[Op, str | None, str | None]] = {
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor", "output_tensor"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "input_tensor", "output_tensor"),
    "allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "allgather_coalesced_": ("all_gather_coalesced", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor_coalesced", "inputs", "outputs"),
    "allreduce_": ("all_reduce", "tensors", None),
    "allreduce_coalesced_": ("all_reduce_coalesced", "tensors", None),
    "alltoall_": ("all_to_all", "input_tensors", "output_tensors"),
    "alltoall_base_": ("all_to_all_single", "input", "output"),
    "barrier": ("barrier", None, None),
    "broadcast_": ("broadcast", "tensors", None),
    "gather_": ("gather", "input_tensors", "output_tensors"),
    "monitored_barrier_": ("monitored_barrier", None, None),
    "recv_": ("recv", "tensors", None),
    "recv_any_source_": ("recv", "tensors", None),
    "reduce_": ("reduce", "tensors", None),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "inputs", "outputs"),
    "scatter_": ("scatter", "input_tensors", "output_tensors"),
    "send": ("send", "tensors", None),
}


class ThreadGroup(dist.ProcessGroup):
    def __init__(self, member: Member, store: dist.Store) -> None:
        super().__init__(member.rank, member.size)  # type: ignore[call-arg]
        self._member = member
        self._store = store
        self._arguments: Iterable[object] | None = None
        # C++ holds only its own half of a work, whose wait would never end without ours.
        self._lent: list[ThreadWork] = []
        self._batch: Batch | None = None
        internals.attach_placeholder_backend(self, member.rank, member.size)

    def getBackendName(self) -> str:
        return BACKEND

    def get_group_store(self) -> dist.Store:
        return self._store

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = Batch()

    def _end_coalescing(self, device: torch.device) -> Batch:
        batch, self._batch = self._batch, None
        return batch or Batch()

    def _call(self, operation: Operation, timeout: timedelta) -> ThreadWork:
        arguments, self._arguments = self._arguments, None
        factor = _factor(arguments or ()) if operation.reduce_op == "PREMUL_SUM" else None
        work = self._member.call(self, operation, internals.seconds(timeout), factor)
        self._lent = [lent for lent in self._lent if not lent.finished]
        self._lent.append(work)
        if self._batch is not None:
            self._batch.works.append(work)
        return work


def _factor(arguments: Iterable[Any]) -> float | torch.Tensor:
    for argument in arguments:
        reduce_op = getattr(argument, "reduceOp", argument)
        if isinstance(reduce_op, dist.ReduceOp):
            return internals.premultiplier(reduce_op)
    raise RuntimeError("Cannot use ReduceOp.PREMUL_SUM without its factor.")


def _override(name: str) -> Callable[..., object]:
    """Make a method that only calls torch's.

    Its caller, in Python or in C++, gets a reference that keeps the whole work alive. It also
    sees the options, of which the operator loses the factor of a PREMUL_SUM.
    """
    inherited = getattr(dist.ProcessGroup, name)

    def method(self: ThreadGroup, *args: object, **kwargs: object) -> object:
        self._arguments = (*args, *kwargs.values())
        try:
            work = inherited(self, *args, **kwargs)
        finally:
            self._arguments = None
        if self._lent and self._lent[-1] is work and not internals.tracks_inflight():
            self._lent.pop()
        return work

    # By the name of the calling frame, pybind11 tells a call to the base class from a new call.
    method.__code__ = method.__code__.replace(co_name=name)
    return internals.untraced(method)


for _name in internals.GROUP_METHODS:
    setattr(ThreadGroup, _name, _override(_name))


def install() -> object:
    """Catch the operators' calls on thread groups, for as long as the result is kept."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _OPERATORS:
        library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)
    return library


def _kernel(name: str) -> Callable[..., object]:
    operator = getattr(torch.ops.c10d, name).default
    op, inputs, outputs = _OPERATORS[name]
    parameters, returns_tensors = internals.signature(operator)

    @internals.untraced
    def kernel(keys: Any, *args: Any) -> object:
        given = dict(zip(parameters, args, strict=False))
        group = dist.ProcessGroup.unbox(given["process_group"])
        if not isinstance(group, ThreadGroup) or internals.is_meta(keys):
            return internals.redispatch(operator, keys, args)
        timeout = timedelta(milliseconds=given.get("timeout", 0))
        if op == "monitored_barrier":
            group._member.monitored_barrier(group, timeout, given["wait_all_ranks"])
            return None
        reduce_op = given.get("reduce_op")
        tensors = _flat(given[inputs]) if inputs else ()
        if first := given.get("root_tensor"):
            tensors = [tensors[first], *tensors[:first], *tensors[first + 1 :]]
        operation = Operation(
            op,
            inputs=tensors,
            outputs=_flat(given[outputs]) if outputs else (),
            reduce_op=None if reduce_op is None else _REDUCE_OPS[reduce_op.op()],
            root=given.get("root_rank"),
            peer=given.get("dst", given.get("src")),
            tag=given.get("tag", 0),
            input_splits=given.get("input_split_sizes", ()),
            output_splits=given.get("output_split_sizes", ()),
        )
        work = group._call(operation, timeout).boxed()
        return (args[0], work) if returns_tensors else work

    return kernel


def _flat(tensors: torch.Tensor | list[Any]) -> Sequence[torch.Tensor]:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    if tensors and isinstance(tensors[0], list):
        return [tensor for inner in tensors for tensor in inner]
    return tensors
