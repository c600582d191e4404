"""Finds calls that cannot be computed together. The readable report is made elsewhere."""

from collections.abc import Hashable, Sequence

import torch

from rankwise.dispatch.outlines import outline_of, traits_of
from rankwise.fake.checks import Tensors, tensors_of
from rankwise.fake.results import element_counts
from rankwise.verdict.memory import Outline, find_crossing, memory_of
from rankwise.verdict.operation import Operation


def disagreement(operations: Sequence[Operation]) -> str | None:
    """Say how the ranks' calls to one collective differ, if they do."""
    expected = _signature(operations[0])
    for rank, operation in enumerate(operations):
        if _signature(operation) != expected:
            return _contrast(0, operations[0], rank, operation)
    if operations[0].op == "all_to_all_single":
        return _uneven_all_to_all(operations) or _wrong_in_memory(operations)
    return _wrong_in_memory(operations)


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


def _wrong_in_memory(operations: Sequence[Operation]) -> str | None:
    """Say why gloo, which moves raw memory, would give these calls wrong values."""
    op, advice = operations[0].op, "so gloo would give wrong values. Pass tensor.contiguous()"
    sides = [tensors_of(operation) for operation in operations]
    tensors = (each for inputs, outputs in sides for each in (*inputs, *outputs))
    if all(each.layout != torch.strided or each.is_contiguous() for each in tensors):
        return None
    memories = [
        memory_of(op, _outlines(inputs), _outlines(outputs), len(sides))
        for inputs, outputs in sides
    ]
    for rank, memory in enumerate(memories):
        if memory.misread:
            return f"in {op}, rank {rank}'s tensor has the strides {memory.strides}, {advice}"
    odd = next((rank for rank, each in enumerate(memories) if each.shared != memories[0].shared), 0)
    crossing = (0, odd) if odd else find_crossing(op, memories, operations[0].root)
    if crossing is None:
        return None
    one, other = crossing
    return f"in {op}, ranks {one} and {other} lay their tensors out in different orders, {advice}"


def _outlines(tensors: Tensors) -> list[Outline]:
    return [outline_of(traits_of(each)) for each in tensors]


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
