"""Refuses buffers that overlap within one call or batch, where NCCL's result is left to timing."""

import itertools
from collections.abc import Sequence

import torch

from rankwise.nccl.checks import tensors_of
from rankwise.verdict.operation import Operation

__tracebackhide__ = True


def check_call(operation: Operation, rank: int, size: int) -> None:
    """`operation` has passed the other checks, so the tensors that matter here are dense."""
    op = operation.op
    inputs, outputs = tensors_of(operation)
    if op.startswith("all_gather_into_tensor"):
        for part, whole in zip(inputs, outputs, strict=True):
            _require_apart_or_in_place(op, part, whole, rank)
    elif op.startswith("reduce_scatter_tensor"):
        for part, whole in zip(outputs, inputs, strict=True):
            _require_apart_or_in_place(op, part, whole, rank)
    elif op.startswith("all_to_all") and size > 1:
        pairs = itertools.product(enumerate(inputs), enumerate(outputs))
        for (sent, input), (received, output) in pairs:
            stays = op == "all_to_all" and sent == received == rank
            if not stays and _overlap(input, output):
                raise ValueError(
                    f"{op}: the output shares memory with the input, so NCCL may overwrite values "
                    "before it has sent them. Pass another tensor as the output."
                )


def check_batch(operations: Sequence[Operation], rank: int) -> None:
    """A batch's messages all move at once."""
    messages = [each for each in operations if each.op in ("send", "recv")]
    for first, second in itertools.combinations(messages, 2):
        if first.op == second.op == "send" or first.peer == second.peer == rank:
            continue
        one, other = tensors_of(first)[0][0], tensors_of(second)[0][0]
        # Torch's pipelines connect by receiving twice into one number, which they never read.
        is_dummy = first.op == second.op and one.numel() == other.numel() == 1
        if _overlap(one, other) and not is_dummy:
            raise ValueError(
                f"A {first.op} and a {second.op} of one batch share memory, and NCCL runs them at "
                "once. Give each receive a tensor of its own."
            )


def _require_apart_or_in_place(op: str, part: torch.Tensor, whole: torch.Tensor, rank: int) -> None:
    if _overlap(part, whole) and part.data_ptr() != whole.data_ptr() + rank * part.nbytes:
        raise ValueError(
            f"{op}: the input and the output share memory. NCCL works in place only if the smaller "
            f"is this rank's own chunk of the larger. Pass chunk {rank}, or another tensor."
        )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    begin = max(each.data_ptr() for each in (first, second))
    return begin < min(each.data_ptr() + each.nbytes for each in (first, second))
