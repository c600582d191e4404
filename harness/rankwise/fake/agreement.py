"""Finds calls that cannot be computed together. The readable report is made elsewhere."""

from collections.abc import Hashable, Iterator, Sequence

import torch

from rankwise.fake.checks import tensors_of
from rankwise.fake.results import element_counts
from rankwise.verdict.operation import Operation


def disagreement(operations: Sequence[Operation]) -> str | None:
    """Say how the ranks' calls to one collective differ, if they do."""
    expected = _signature(operations[0])
    for rank, operation in enumerate(operations):
        if _signature(operation) != expected:
            return _contrast(0, operations[0], rank, operation)
    if operations[0].op == "all_to_all_single":
        return _uneven_all_to_all(operations)
    for rank, tensor, other_rank, other in _paired_as_memory(operations):
        if _memory_order(tensor) != _memory_order(other):
            return (
                f"{operations[0].op} pairs rank {rank}'s tensor of {_layout(tensor)} with rank "
                f"{other_rank}'s of {_layout(other)}. Their elements lie in different orders in "
                "memory, so gloo would give wrong values. Pass tensor.contiguous()"
            )
    return None


def message_disagreement(source: int, send: Operation, target: int, recv: Operation) -> str | None:
    """Say how a message differs from the tensor that is to receive it, if it does."""
    (sent,), _ = tensors_of(send)
    (buffer,), _ = tensors_of(recv)
    if (sent.dtype, sent.numel()) != (buffer.dtype, buffer.numel()):
        return _contrast(source, send, target, recv)
    return None


def _signature(operation: Operation) -> Hashable:
    inputs, outputs = tensors_of(operation)
    payload: Hashable
    if operation.op == "all_to_all_single":
        payload = inputs[0].dtype
    else:
        # Gloo moves flat memory, so equal counts in different shapes still make sense.
        payload = tuple(
            (tensor.dtype, tensor.shape if tensor.is_sparse else tensor.numel())
            for tensor in (outputs if operation.op == "scatter" else inputs)
        )
    return operation.op, operation.reduce_op, operation.root, payload


def _paired_as_memory(
    operations: Sequence[Operation],
) -> Iterator[tuple[int, torch.Tensor, int, torch.Tensor]]:
    """Yield the ranks and tensors that gloo combines or copies with no regard for strides."""
    op = operations[0].op
    if op in ("all_reduce", "broadcast", "reduce") or op.startswith("reduce_scatter_tensor"):
        models = tensors_of(operations[0])[0]
        for rank, operation in enumerate(operations):
            for model, tensor in zip(models, tensors_of(operation)[0], strict=True):
                yield 0, model, rank, tensor
    elif op in ("scatter", "reduce_scatter"):
        for sender, operation in enumerate(operations):
            for receiver, tensor in enumerate(tensors_of(operation)[0]):
                # A rank's own part of a reduce_scatter is copied properly.
                if op == "scatter" or sender != receiver:
                    yield sender, tensor, receiver, tensors_of(operations[receiver])[1][0]


def _memory_order(tensor: torch.Tensor) -> list[tuple[int, int]] | None:
    """Return the dimensions and their sizes from the outermost in, unless that is their order."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return None
    dims = [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.stride(dim)]
    by_stride = sorted(dims, key=tensor.stride, reverse=True)
    return None if by_stride == dims else [(dim, tensor.shape[dim]) for dim in by_stride]


def _layout(tensor: torch.Tensor) -> str:
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"


def _uneven_all_to_all(operations: Sequence[Operation]) -> str | None:
    size = len(operations)
    sent, expected = [], []
    for operation in operations:
        (source,), (target,) = tensors_of(operation)
        sent.append(element_counts(source, operation.input_splits, size))
        expected.append(element_counts(target, operation.output_splits, size))
    for receiver, arriving in enumerate(zip(*sent, strict=True)):
        if list(arriving) != expected[receiver]:
            return (
                f"in all_to_all_single, rank {receiver} expects {expected[receiver]} elements "
                f"from the ranks, but they send it {list(arriving)}"
            )
    return None


def _contrast(rank: int, operation: Operation, other_rank: int, other: Operation) -> str:
    return f"rank {rank} called {_describe(operation)}, but rank {other_rank} {_describe(other)}"


def _describe(operation: Operation) -> str:
    inputs, outputs = tensors_of(operation)
    words = [operation.op, operation.reduce_op or ""]
    words += [f"{tensor.dtype}{list(tensor.shape)}" for tensor in (inputs or outputs)[:4]]
    if operation.root is not None:
        words.append(f"with root {operation.root}")
    return " ".join(filter(None, words))
