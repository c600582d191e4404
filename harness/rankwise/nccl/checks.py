"""Refuses the arguments that NCCL refuses, and those that it would take and get wrong.

Errors have the types and the key phrases of torch's, so a test that expects one runs on both.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist

from rankwise.dispatch.outlines import outline_of, traits_of
from rankwise.verdict.memory import Outline
from rankwise.verdict.operation import Operation

__tracebackhide__ = True

Tensors = Sequence[torch.Tensor]

_INTEGRAL = {torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool}
_FLOATING = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
_FLOAT8_FNUZ = {torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
_CARRIED = _INTEGRAL | _FLOATING | _COMPLEX | _FLOAT8 | _FLOAT8_FNUZ
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def tensors_of(operation: Operation) -> tuple[Tensors, Tensors]:
    """Return the inputs and the outputs."""
    return cast(Tensors, operation.inputs), cast(Tensors, operation.outputs)


def check(operation: Operation, rank: int, size: int, bound: torch.device | None) -> None:
    """Raise if this rank cannot make the call. `bound` is the group's `device_id`."""
    op = operation.op
    if op == "barrier":
        return
    _check_supported(operation)
    inputs, outputs = tensors_of(operation)
    if operation.root is not None and not 0 <= operation.root < size:
        raise ValueError(f"{op}: invalid root rank: {operation.root}, in a group of {size}.")
    if op == "gather_into_tensor" and rank != operation.root:
        outputs = ()
    _check_tensors(op, [*inputs, *outputs], bound)
    if operation.reduce_op:
        for tensor in inputs:
            _check_reduction(op, operation.reduce_op, tensor.dtype)

    if op in ("send", "recv"):
        _require_one(op, inputs)
        if not 0 <= (operation.peer or 0) < size:
            raise dist.DistBackendError(f"{op}: a group of {size} has no rank {operation.peer}.")
        _require_dense(op, inputs, "Tensors for P2P must be non-overlapping and dense")
    elif op in ("all_reduce", "broadcast", "reduce"):
        _require_one(op, inputs)
        _require_contiguous(op, inputs)
    elif op == "all_reduce_coalesced":
        _require_one_dtype(op, inputs, "Tensors must have identical type")
        _require_dense(op, inputs, "Tensors must be non-overlapping and dense")
    elif op == "all_gather":
        _check_list(op, inputs, outputs, rank, size)
    elif op == "reduce_scatter":
        _check_list(op, outputs, inputs, rank, size)
    elif op == "gather":
        _require_one(op, inputs)
        _require_contiguous(op, inputs)
        if rank == operation.root:
            _check_dealt(op, inputs[0], outputs, size)
            _require_same_order(op, inputs[0], [*outputs[:rank], *outputs[rank + 1 :]])
    elif op == "scatter":
        _require_one(op, outputs)
        _require_raw(op, [*inputs, *outputs])
        if rank == operation.root:
            _check_dealt(op, outputs[0], inputs, size)
    elif op in ("all_gather_into_tensor", "gather_into_tensor"):
        _require_contiguous(op, [*inputs, *outputs])
        if outputs:
            _check_whole(op, inputs[0], outputs[0], size, "input", "output")
    elif op == "all_gather_into_tensor_coalesced":
        _check_wholes(op, inputs, outputs, size, "input", "output")
    elif op.startswith("reduce_scatter_tensor"):
        _check_wholes(op, outputs, inputs, size, "output", "input")
    elif op == "all_to_all":
        _require_length(op, inputs, size)
        _require_length(op, outputs, size)
        _require_contiguous(op, [*inputs, *outputs])
    elif op == "all_to_all_single":
        _require_contiguous(op, [*inputs, *outputs])
        _require_one_dtype(
            op, [*inputs, *outputs], "NCCL would read the output as the input's type"
        )
        _check_splits(inputs[0], operation.input_splits, size)
        _check_splits(outputs[0], operation.output_splits, size)


def refusal_of_host_tensor(operation: Operation, device: str) -> RuntimeError:
    return RuntimeError(
        f"{operation.op}: No backend type associated with device type {device}. NCCL carries only "
        'cuda tensors: move this one to the GPU, or make the group with "cpu:gloo,cuda:nccl".'
    )


def check_messages_to_self(operations: Sequence[Operation], rank: int) -> None:
    """`operations` are a batch, or one call by itself."""
    own = [each.op for each in operations if each.peer == rank]
    if own.count("send") != own.count("recv"):
        raise dist.DistBackendError(
            "NCCL error: invalid usage. A rank's send to itself needs its receive in the same "
            "dist.batch_isend_irecv."
        )


def _check_supported(operation: Operation) -> None:
    if operation.op == "recv" and operation.peer is None:
        raise NotImplementedError("NCCL does not support recvAnysource. Name the sender, in src=.")
    if operation.op == "all_gather_coalesced":
        raise NotImplementedError(
            "NCCL does not support allgather_coalesced. Use dist.all_gather for each tensor."
        )
    if operation.op == "monitored_barrier":
        raise RuntimeError("NCCL does not support monitoredBarrier. Use a gloo group for it.")


def _check_tensors(op: str, tensors: Tensors, bound: torch.device | None) -> None:
    if not tensors:
        raise ValueError(f"{op}: Tensor list must be nonempty.")
    for tensor in tensors:
        if not tensor.is_cuda or tensor.layout != torch.strided:
            raise ValueError(
                f"{op}: Tensors must be CUDA and dense, but one is {tensor.layout} on "
                f"{tensor.device}. Pass tensor.to_dense().cuda()."
            )
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"{op}: Tensors must be on the same device, but are on {tensors[0].device} and "
                f"{tensor.device}. Move them to the rank's own GPU."
            )
        if tensor.dtype not in _CARRIED:
            raise TypeError(
                f"{op}: Input tensor data type is not supported for NCCL process group: "
                f"{tensor.dtype}. Convert it, or send tensor.view(torch.uint8)."
            )
    if bound is not None and tensors[0].device != bound:
        raise dist.DistBackendError(
            f"{op}: Tensor found on device {tensors[0].device} but backend constrained to {bound}, "
            "by device_id. Move it there."
        )


def _check_reduction(op: str, reduce_op: str, dtype: torch.dtype) -> None:
    if dtype in _FLOAT8_FNUZ:
        raise RuntimeError(f"{op}: Unsupported Float8 type for NCCL reduction: {dtype}.")
    if reduce_op in ("BAND", "BOR", "BXOR"):
        raise ValueError(
            f"{op}: Cannot use ReduceOp.{reduce_op} with NCCL. For flags, use MIN or MAX."
        )
    if dtype in _FLOAT8:
        raise dist.DistBackendError(
            f"{op}: FP8 reduction support begins with sm90, and a virtual GPU is sm80. "
            "Reduce tensor.bfloat16()."
        )
    if reduce_op == "AVG" and dtype == torch.bool:
        raise TypeError(f"{op}: Cannot use ReduceOp.AVG with boolean inputs.")
    if reduce_op == "PREMUL_SUM" and dtype in _INTEGRAL:
        raise TypeError(f"{op}: PreMulSum Data type must be a floating one, not {dtype}.")
    if dtype in _COMPLEX and reduce_op not in ("SUM", "AVG", "PREMUL_SUM"):
        raise RuntimeError(f"{op} does not support ReduceOp.{reduce_op} on complex tensors.")


def _check_list(op: str, singles: Tensors, parts: Tensors, rank: int, size: int) -> None:
    """The list forms copy equal parts with regard for strides, and use uneven ones as they lie."""
    _require_one(op, singles)
    _require_contiguous(op, singles)
    _require_length(op, parts, size)
    _require_one_dtype(op, [*singles, *parts], "Tensors must have identical type")
    if singles[0].numel() != parts[rank].numel():
        raise ValueError(
            f"{op}: input and output must have the same number of elements, but this rank's place "
            f"in the list has {parts[rank].numel()}, and its own tensor {singles[0].numel()}."
        )
    if not are_even(parts):
        _require_raw(op, parts)
        _require_same_order(op, singles[0], [parts[rank]])


def are_even(tensors: Tensors) -> bool:
    return all(tensor.shape == tensors[0].shape for tensor in tensors)


def _check_dealt(op: str, model: torch.Tensor, tensors: Tensors, size: int) -> None:
    _require_length(op, tensors, size)
    for index, tensor in enumerate(tensors):
        if tensor.dtype != model.dtype:
            found = f"type at index {index} (expected {model.dtype}, got {tensor.dtype})"
            raise ValueError(f"{op}: invalid tensor {found}.")
        if tensor.shape != model.shape:
            found = f"size at index {index} (expected {[*model.shape]}, got {[*tensor.shape]})"
            raise ValueError(f"{op}: invalid tensor {found}. Pad them to one size.")


def _check_wholes(op: str, parts: Tensors, wholes: Tensors, size: int, *roles: str) -> None:
    _require_length(op, wholes, len(parts))
    for part, whole in zip(parts, wholes, strict=True):
        _check_whole(op, part, whole, size, *roles)
        _require_raw(op, [part, whole])
        # In another order, the parts still lie one after another if the first dimension leads.
        own, joint = ([dim for dim, _ in _outline(each).order] for each in (part, whole))
        if size > 1 and joint[:1] == [0]:
            own, joint = [dim for dim in own if dim], joint[1:]
        elif size > 1 and joint:
            raise _misread(op, whole)
        if own != joint:
            raise _misread(op, part if own else whole)


def _check_whole(op: str, part: torch.Tensor, whole: torch.Tensor, size: int, *roles: str) -> None:
    of_part, of_whole = roles
    if whole.dtype != part.dtype:
        same = (
            "must have the same type as" if of_whole == "output" else "must be the same type as the"
        )
        raise TypeError(
            f"{op}: {of_whole} tensor {same} {of_part} tensor, but they are {whole.dtype} and "
            f"{part.dtype}."
        )
    if whole.numel() != part.numel() * size:
        rule = "output tensor size must be equal to world_size times input tensor size"
        if of_whole == "input":
            rule = "input tensor must be the same size as output size times world size"
        raise ValueError(f"{op}: {rule}, but {whole.numel()} is not {size} times {part.numel()}.")


def _check_splits(tensor: torch.Tensor, splits: Sequence[int], size: int) -> None:
    op = "all_to_all_single"
    rows = tensor.size(0)
    if not splits:
        if rows % size:
            raise RuntimeError(
                f"{op}: Tensor's dim 0 does not divide equally across group size: {rows} rows "
                f"for {size} ranks. Pass split sizes."
            )
    elif len(splits) != size:
        raise RuntimeError(f"{op}: Number of tensor splits not equal to group size: {splits}.")
    elif sum(splits) != rows or min(splits) < 0:
        raise RuntimeError(f"{op}: Split sizes doesn't match total dim 0 size: {splits}, {rows}.")


def _require_one(op: str, tensors: Tensors) -> None:
    if len(tensors) != 1:
        raise RuntimeError(
            f"{op}: Expecting one tensor only but got multiple. Make a call for each."
        )


def _require_length(op: str, tensors: Tensors, length: int) -> None:
    if len(tensors) != length:
        raise ValueError(f"{op}: Incorrect list size {len(tensors)}. It should be {length}.")


def _require_one_dtype(op: str, tensors: Tensors, reason: str) -> None:
    dtypes = sorted({str(tensor.dtype) for tensor in tensors})
    if len(dtypes) > 1:
        raise TypeError(f"{op}: {reason}, and these are {' and '.join(dtypes)}.")


def _require_contiguous(op: str, tensors: Tensors) -> None:
    for tensor in tensors:
        other = _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
        if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=other)):
            raise ValueError(f"{op}: Tensors must be contiguous, but {_advice(tensor)}")


def _require_dense(op: str, tensors: Tensors, rule: str) -> None:
    for tensor in tensors:
        if _outline(tensor).has_gaps:
            raise ValueError(f"{op}: {rule}, but {_advice(tensor)}")


def _require_raw(op: str, tensors: Tensors) -> None:
    for tensor in tensors:
        if _outline(tensor).has_gaps:
            raise _misread(op, tensor)


def _require_same_order(op: str, model: torch.Tensor, tensors: Tensors) -> None:
    for tensor in tensors:
        if _outline(tensor).has_gaps or _outline(tensor).order != _outline(model).order:
            raise _misread(op, model if tensor.is_contiguous() else tensor)


def _misread(op: str, tensor: torch.Tensor) -> ValueError:
    return ValueError(
        f"{op}: NCCL checks no strides here, and would give wrong values, as {_advice(tensor)}"
    )


def _advice(tensor: torch.Tensor) -> str:
    layout = f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"
    return f"one has {layout}. Pass tensor.contiguous()."


def _outline(tensor: torch.Tensor) -> Outline:
    return outline_of(traits_of(tensor))
