"""Refuses the arguments that gloo refuses, from what one rank can see by itself.

Messages keep gloo's key phrases, so a test that matches on them runs on both.
"""

from collections.abc import Sequence

import torch

from rankwise.verdict.operation import Operation

Tensors = Sequence[torch.Tensor]

_INTEGRAL = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_COMPLEX = {torch.complex64, torch.complex128}
_CARRIED = _INTEGRAL | _COMPLEX | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_BITWISE = ("BAND", "BOR", "BXOR")


def tensors_of(operation: Operation) -> tuple[Tensors, Tensors]:
    """Return the inputs and the outputs."""
    return operation.inputs, operation.outputs  # type: ignore[return-value]


def check(operation: Operation, rank: int, size: int) -> None:
    """Raise if this rank, of a group of this size, cannot make the call."""
    op = operation.op
    if op in ("barrier", "monitored_barrier"):
        return
    inputs, outputs = tensors_of(operation)
    if op in ("send", "recv"):
        _check_message(operation, rank, size)
        return
    if operation.root is not None and not 0 <= operation.root < size:
        raise _refusal(op, f"invalid root rank: {operation.root}, in a group of {size}")
    if not inputs and not outputs:
        raise _refusal(op, "requires non-empty tensor list")
    for tensor in (*inputs, *outputs):
        _check_element_type(operation, tensor)

    if op in ("all_reduce", "broadcast", "reduce"):
        if op == "reduce":
            _require_length(op, "input", inputs, 1)
        _require_like(op, inputs[0], inputs[1:])
    elif op == "all_reduce_coalesced":
        if len({tensor.dtype for tensor in inputs}) > 1:
            raise _refusal(op, "tensors must all have the same type")
    elif op == "all_gather":
        _require_length(op, "output", outputs, size * len(inputs) ** 2)
        _require_like(op, inputs[0], outputs)
    elif op == "all_gather_coalesced":
        _require_length(op, "output", outputs, size * len(inputs))
        for index, tensor in enumerate(inputs):
            _require_like(op, tensor, outputs[index :: len(inputs)])
    elif op.startswith("all_gather_into_tensor"):
        _require_concatenation(op, parts=inputs, wholes=outputs, size=size)
    elif op.startswith("reduce_scatter_tensor"):
        _require_concatenation(op, parts=outputs, wholes=inputs, size=size)
    elif op == "reduce_scatter":
        _require_length(op, "input", inputs, size)
        _require_like(op, inputs[rank], outputs)
    elif op == "gather" and rank == operation.root:
        _require_length(op, "output", outputs, size)
        _require_like(op, inputs[0], outputs)
    elif op == "gather_into_tensor" and rank == operation.root:
        _check_gathered(inputs[0], outputs[0], size)
    elif op == "scatter":
        if rank == operation.root:
            _require_length(op, "input", inputs, size)
            _require_like(op, outputs[0], inputs)
    elif op == "all_to_all":
        _require_length(op, "input", inputs, size)
        _require_length(op, "output", outputs, size)
        _require_like(op, inputs[0], inputs)
        _require_like(op, inputs[0], outputs)
    elif op == "all_to_all_single":
        if not inputs[0].is_contiguous():
            raise ValueError(f"{op}: Tensors must be contiguous. Pass input.contiguous().")
        _check_splits(inputs[0], operation.input_splits, size)
        _check_splits(outputs[0], operation.output_splits, size)


def _refusal(op: str, reason: str) -> RuntimeError:
    return RuntimeError(f"{op}: {reason}.")


def _check_message(operation: Operation, rank: int, size: int) -> None:
    op, peer = operation.op, operation.peer
    tensors, _ = tensors_of(operation)
    if len(tensors) != 1:
        raise _refusal(op, f"takes a single tensor, not {len(tensors)}")
    if tensors[0].layout != torch.strided:
        raise _refusal(op, "input tensor has to be dense")
    if not tensors[0].is_contiguous():
        raise _refusal(op, "input tensor has to be contiguous")
    if operation.tag < 0:
        raise _refusal(op, f"Tag must be nonnegative, not {operation.tag}")
    if peer is not None and (peer == rank or not 0 <= peer < size):
        raise _refusal(op, f"rank {rank} of a group of {size} has no connection to rank {peer}")


def _check_element_type(operation: Operation, tensor: torch.Tensor) -> None:
    op, reduce_op, dtype = operation.op, operation.reduce_op, tensor.dtype
    if dtype not in _CARRIED:
        raise _refusal(op, f"Invalid scalar type {dtype}. Send tensor.view(torch.uint8)")
    if tensor.layout != torch.strided and (op, reduce_op) != ("all_reduce", "SUM"):
        raise _refusal(op, "sparse tensors only work in all_reduce, with ReduceOp.SUM")
    if reduce_op in (None, "SUM"):
        return
    if reduce_op in _BITWISE and dtype not in _INTEGRAL:
        raise _refusal(op, f"Cannot use ReduceOp.{reduce_op} with non-integral dtype {dtype}")
    if reduce_op in ("AVG", "PREMUL_SUM"):
        if dtype in _INTEGRAL:
            raise _refusal(op, f"the result of ReduceOp.{reduce_op} can't be cast to {dtype}")
    elif dtype in _COMPLEX:
        raise _refusal(op, f"does not support ReduceOp.{reduce_op} on complex tensors")


def _require_length(op: str, role: str, tensors: Tensors, length: int) -> None:
    if len(tensors) != length:
        raise _refusal(
            op, f"invalid {role} tensor list size (expected length {length}, got {len(tensors)})"
        )


def _require_like(op: str, model: torch.Tensor, tensors: Tensors) -> None:
    shape, dtype = model.shape, model.dtype
    for index, tensor in enumerate(tensors):
        _require(op, index, tensor, shape, dtype)


def _require(
    op: str, index: int, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    if tensor.dtype != dtype:
        raise _refusal(
            op, f"invalid tensor type at index {index} (expected {dtype}, got {tensor.dtype})"
        )
    if tensor.shape != shape:
        sizes = f"expected {list(shape)}, got {list(tensor.shape)}"
        raise _refusal(op, f"invalid tensor size at index {index} ({sizes})")


def _require_concatenation(op: str, *, parts: Tensors, wholes: Tensors, size: int) -> None:
    _require_length(op, "output", wholes, len(parts))
    for index, (part, whole) in enumerate(zip(parts, wholes, strict=True)):
        if part.dim() == 0:
            raise _refusal(op, "invalid tensor size: a scalar has no rows. Pass tensor.view(1)")
        _require(op, index, whole, (part.shape[0] * size, *part.shape[1:]), part.dtype)


def _check_gathered(part: torch.Tensor, whole: torch.Tensor, size: int) -> None:
    op = "gather_into_tensor"
    if whole.dtype != part.dtype:
        raise _refusal(op, f"invalid tensor type (expected {part.dtype}, got {whole.dtype})")
    if not whole.is_contiguous():
        raise _refusal(op, "the output tensor must be contiguous")
    if whole.numel() != size * part.numel():
        counts = f"expected {size * part.numel()} elements, got {whole.numel()}"
        raise _refusal(op, f"invalid output tensor size ({counts})")


def _check_splits(tensor: torch.Tensor, splits: Sequence[int], size: int) -> None:
    op = "all_to_all_single"
    rows = tensor.shape[0] if tensor.dim() else 1
    if not splits:
        if tensor.numel() % size:
            raise _refusal(op, f"{rows} rows do not divide equally among {size} ranks. Pass splits")
    elif len(splits) != size:
        raise _refusal(op, f"Number of tensor splits not equal to group size: {splits} for {size}")
    elif sum(splits) != rows or min(splits) < 0:
        raise _refusal(op, f"Split sizes doesn't match total dim 0 size: {splits} for {rows} rows")
