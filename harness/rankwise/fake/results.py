"""What each rank gets from a collective, given what all of them passed.

Results are host tensors that share no memory with the arguments, since a rank may reuse its own
before the others have collected theirs. Ranks may share a result.
"""

import itertools
from collections.abc import Callable, Sequence

import torch

from rankwise.fake.checks import Tensors, tensors_of
from rankwise.verdict.operation import Operation

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def targets(operation: Operation, rank: int) -> Tensors:
    """Return the tensors that a call fills."""
    inputs, outputs = tensors_of(operation)
    if operation.op == "reduce":
        return inputs if rank == operation.root else ()
    in_place = operation.op in ("all_reduce", "all_reduce_coalesced", "broadcast", "recv")
    return inputs if in_place else outputs


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def compute(operations: Sequence[Operation], inputs: Sequence[Tensors]) -> list[Tensors]:
    """Return each rank's values for its `targets`. The operations must agree."""
    size = len(operations)
    op = operations[0].op
    root = operations[0].root or 0
    reduce_op = operations[0].reduce_op or "SUM"

    def reduced(tensors: Tensors) -> torch.Tensor:
        return _reduce(tensors, reduce_op, size)

    def columns() -> list[Tensors]:
        return list(zip(*inputs, strict=True))

    def for_root(values: Tensors) -> list[Tensors]:
        return [values if rank == root else () for rank in range(size)]

    if op in ("barrier", "monitored_barrier"):
        return [()] * size
    if op in ("all_reduce", "reduce"):
        total = [reduced(list(itertools.chain(*inputs)))] * len(inputs[0])
        return [total] * size if op == "all_reduce" else for_root(total)
    if op == "all_reduce_coalesced":
        return [[reduced(column) for column in columns()]] * size
    if op == "broadcast":
        copies = [host_copy(inputs[root][0])] * len(inputs[0])
        # A root with one tensor is only read.
        return [() if rank == root and len(copies) == 1 else copies for rank in range(size)]
    if op in ("all_gather", "all_gather_coalesced", "gather"):
        gathered = [host_copy(tensor) for tensor in itertools.chain(*inputs)]
        if op == "gather":
            return for_root(gathered)
        return [gathered * len(inputs[0]) if op == "all_gather" else gathered] * size
    if op.startswith("all_gather_into_tensor"):
        return [[_concatenate(column) for column in columns()]] * size
    if op == "gather_into_tensor":
        return for_root([_concatenate(column) for column in columns()])
    if op == "scatter":
        return [[host_copy(tensor)] for tensor in inputs[root]]
    if op == "reduce_scatter":
        return [[reduced(column)] for column in columns()]
    if op.startswith("reduce_scatter_tensor"):
        parts = [reduced(column).tensor_split(size) for column in columns()]
        return list(zip(*parts, strict=True))
    if op == "all_to_all":
        return [[host_copy(tensor) for tensor in column] for column in columns()]
    if op == "all_to_all_single":
        return _all_to_all(operations, [tensors[0].cpu().reshape(-1) for tensors in inputs])
    raise ValueError(f"{op} is not a collective.")


def element_counts(tensor: torch.Tensor, splits: Sequence[int], size: int) -> list[int]:
    """Return how many elements of an all_to_all_single's tensor belong to each rank."""
    if not splits:
        return [tensor.numel() // size] * size
    row = tensor.shape[1:].numel()
    return [rows * row for rows in splits]


def _reduce(tensors: Tensors, reduce_op: str, size: int) -> torch.Tensor:
    total = host_copy(tensors[0])
    if total.is_sparse:
        for tensor in tensors[1:]:
            total = total + tensor.cpu()
        return total.coalesce()
    combine = _COMBINE[reduce_op]
    shape = total.shape
    for tensor in tensors[1:]:
        operand = tensor.cpu()
        combine(total, operand if operand.shape == shape else operand.reshape(shape), out=total)
    return total.div_(size) if reduce_op == "AVG" else total


def _concatenate(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.cpu().reshape(-1) for tensor in tensors])


def _all_to_all(operations: Sequence[Operation], flat: Tensors) -> list[Tensors]:
    size = len(operations)
    if not any(operation.input_splits or operation.output_splits for operation in operations):
        # A transpose, which spares large groups a tensor for each pair of ranks.
        grid = torch.stack([tensor.view(size, tensor.numel() // size) for tensor in flat], dim=1)
        return [[row] for row in grid]
    pieces = [
        tensor.split(element_counts(tensors_of(operation)[0][0], operation.input_splits, size))
        for operation, tensor in zip(operations, flat, strict=True)
    ]
    return [[torch.cat(column)] for column in zip(*pieces, strict=True)]
