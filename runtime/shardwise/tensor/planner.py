"""From an op's rule and its operands' placements to the cheapest plan that is right."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from shardwise import comm
from shardwise.tensor import rules, torch_private
from shardwise.tensor.grid import Grid
from shardwise.tensor.placements import (
    PARTIAL,
    REPLICATE,
    Placement,
    Placements,
    Replicate,
    Shard,
    chunk_lengths,
)
from shardwise.tensor.plan import Kernel, OnPieces, OnWholes, Plan, Rewritten
from shardwise.tensor.rules.call import Call, RejectedError
from shardwise.tensor.rules.rule import Labels, Rewrite, Whole
from shardwise.tensor.spec import Spec
from shardwise.tensor.torch_private import Op
from shardwise.tensor.wrapper import Wrapper

# For one mesh dimension: the label that it cuts, and where that puts each operand and output.
Option = tuple[Hashable, list[Placement], list[Placement]]


def make_plan(
    op: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[torch.Tensor],
    grid: Grid,
    *,
    keep_partial: bool = True,
) -> Plan:
    specs = tuple(_spec_on(grid, tensor, op) for tensor in tensors)
    call = Call(op, args, kwargs, specs)
    kernel = torch_private.bare(op)
    with torch_private.untraced():
        try:
            answer = rules.consult(call)
            if isinstance(answer, Labels):
                plan = _on_pieces(call, answer, keep_partial)
                return Rewritten(_in_float32(call)) if _splits_rounded_sum(plan) else plan
        except RejectedError:
            # The real kernel raises the error that users know, and on whole tensors it raises on
            # every rank. Or else it was only the meta kernel that could not do it.
            answer = Whole()
    if isinstance(answer, Rewrite):
        return Rewritten(answer.function)
    return OnWholes(
        kernel,
        specs,
        call.written,
        warning=None if answer else str(op),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        reads_written=not (answer and answer.overwrites),
    )


def _spec_on(grid: Grid, tensor: torch.Tensor, op: Op) -> Spec:
    if not isinstance(tensor, Wrapper):
        if tensor.layout != torch.strided:
            raise TypeError(
                f"{op} got a {tensor.layout} tensor with a ShardedTensor, which is always dense. "
                "Call to_dense() on the one, or full_tensor() on the other."
            )
        return Spec.like(tensor, grid)
    if tensor._spec.grid.name != grid.name:
        raise ValueError(
            f"{op} got tensors on different meshes: {grid.name} and {tensor._spec.grid.name}. "
            "Move one with distribute(tensor.full_tensor(), mesh, placements)."
        )
    return tensor._spec


def _on_pieces(call: Call, labels: Labels, keep_partial: bool) -> OnPieces:
    grid = call.specs[0].grid
    chosen: list[Option] = []
    for index in range(len(grid.axes)):
        options = _options(call, labels, chosen, keep_partial)
        chosen.append(min(options, key=lambda option: _cost(call, index, option[1])))
    outputs = tuple(
        None if result is None else Spec.like(result, grid, tuple(o[2][n] for o in chosen))
        for n, result in enumerate(call.results)
    )
    kernel = labels.kernel or torch_private.bare(call.op)
    if labels.shape_argument is not None and outputs[0] is not None:
        kernel = _with_argument(kernel, labels.shape_argument, outputs[0].local_shape())
    targets = tuple(tuple(o[1][n] for o in chosen) for n in range(len(call.specs)))
    # An accelerator's kernels do not raise for a bad value: they assert later, or give some result.
    on_cpu = all(spec.device.type == "cpu" for spec in call.specs)
    if labels.checked is not None and on_cpu and outputs[0] is not None:
        kernel = _raising_everywhere(kernel, [targets[n] for n in labels.checked], outputs[0])
    keeps_partial = any(label is None and PARTIAL in inputs for label, inputs, _ in chosen)
    return OnPieces(
        kernel,
        call.specs,
        call.written,
        warning=str(call.op) if labels.warns else None,
        targets=targets,
        outputs=outputs,
        is_view=call.op.is_view,
        flip=labels.flip,
        scales_partial=keeps_partial and labels.linear and rules.takes_scalars(call.op),
    )


def _options(
    call: Call, labels: Labels, chosen: list[Option], keep_partial: bool
) -> Iterator[Option]:
    """What the next mesh dimension may do. Among options of one cost, the first is best."""
    now = [spec.placements[len(chosen)] for spec in call.specs]
    dtypes = {result.dtype for result in call.results if result is not None}
    cut = dict.fromkeys(
        names[placement.dim]
        for names, placement in zip(labels.operands, now, strict=True)
        if isinstance(placement, Shard) and names[placement.dim] is not None
    )
    if labels.ignores_values:
        label = next(iter(cut), None)
        yield label, now, [_place(label, names, REPLICATE) for names in labels.outputs]
        return
    # A change of dtype rounds or wraps each addend, where the unsharded program does so once.
    casts = len(dtypes | {spec.dtype for spec in call.specs}) > 1
    if labels.linear and keep_partial and not casts and set(now) == {PARTIAL}:
        yield None, now, [PARTIAL] * len(labels.outputs)
    for label in cut:
        outputs = [_place(label, names, PARTIAL) for names in labels.outputs]
        sums = PARTIAL in outputs
        if (sums and torch.bool in dtypes) or not _cuts_align(call, labels, label, chosen):
            continue
        inputs = [
            _place(label, names, PARTIAL if sums and n in labels.addends else REPLICATE)
            for n, names in enumerate(labels.operands)
        ]
        yield label, inputs, outputs
    yield None, [REPLICATE] * len(now), [REPLICATE] * len(labels.outputs)


def _place(label: Hashable, names: Sequence[Hashable], otherwise: Placement) -> Placement:
    names = list(names)
    return Shard(names.index(label)) if label is not None and label in names else otherwise


def _cuts_align(call: Call, labels: Labels, label: Hashable, chosen: list[Option]) -> bool:
    """Whether each rank would get the same fraction of every dimension that has this label."""
    tensors = zip([*call.operands, *call.results], [*labels.operands, *labels.outputs], strict=True)
    lengths = {
        tensor.shape[list(names).index(label)]
        for tensor, names in tensors
        if tensor is not None and label in list(names)
    }
    if len(lengths) == 1:
        return True
    cutting = [*(option[0] == label for option in chosen), True]
    common, fractions = math.prod(lengths), set()
    for length in lengths:
        pieces = [length]
        for axis, cuts in zip(call.specs[0].grid.axes, cutting, strict=False):
            if cuts:
                pieces = [n for piece in pieces for n in chunk_lengths(piece, axis.size)]
        fractions.add(tuple(n * common // max(length, 1) for n in pieces))
    return common > 0 and len(fractions) == 1


def _cost(call: Call, index: int, targets: list[Placement]) -> tuple[int, int]:
    """How many written operands must move, and so move back; then roughly the bytes sent."""
    rewritten = sent = 0
    for n, (spec, new) in enumerate(zip(call.specs, targets, strict=True)):
        old = spec.placements[index]
        if old == new:
            continue
        rewritten += n in call.written
        if not isinstance(old, Replicate):
            trips = (2 if old == PARTIAL else 1) * (1 if isinstance(new, Shard) else 2)
            sent += trips * math.prod(spec.shape) * spec.dtype.itemsize
    return rewritten, sent


def _splits_rounded_sum(plan: OnPieces) -> bool:
    """Whether the plan rounds each rank's share of a sum that torch takes in float32."""
    for output in plan.outputs:
        if output is None or output.dtype not in _narrow_dtypes(output.grid):
            continue
        for index, placement in enumerate(output.placements):
            if placement == PARTIAL and any(isinstance(t[index], Shard) for t in plan.targets):
                return not plan.written
    return False


def _narrow_dtypes(grid: Grid) -> tuple[torch.dtype, ...]:
    """A share in float16 may overflow. One in bfloat16 only rounds, which suits activations.

    But an optimiser that computes in it, as Muon does, must give the unsharded program's weights.
    """
    return (torch.float16, torch.bfloat16) if grid.has_batches else (torch.float16,)


def _in_float32(call: Call) -> Kernel:
    """Compute the op in float32. The cast back takes the pending sum."""
    op, narrow = call.op, _narrow_dtypes(call.specs[0].grid)
    dtypes = [None if result is None else result.dtype for result in call.results]

    def widened(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in narrow:
            return value.float()
        return torch.float32 if isinstance(value, torch.dtype) and value in narrow else value

    def run(*args: Any, **kwargs: Any) -> Any:
        wide = op(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
        if isinstance(wide, torch.Tensor):
            return wide.to(dtypes[0])
        results = zip(wide, dtypes, strict=True)
        return tuple(None if result is None else result.to(dtype) for result, dtype in results)

    return run


def _raising_everywhere(kernel: Kernel, checked: Sequence[Placements], output: Spec) -> Kernel:
    """Have the ranks share the kernel's error, unless each would meet a bad value by itself."""
    is_cut = any(isinstance(placement, Shard) for target in checked for placement in target)
    if not (is_cut or output.has_empty_piece):
        return kernel
    places = zip(output.grid.axes, output.placements, strict=True)
    axes = [axis for axis, placement in places if isinstance(placement, Shard) and axis.size > 1]

    def run(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, torch.Tensor) and torch_private.is_traced(arg) for arg in args):
            return kernel(*args, **kwargs)
        with comm.Team(tuple(axes)).all_or_none():
            return kernel(*args, **kwargs)

    return run


def _with_argument(kernel: Kernel, position: int, value: object) -> Kernel:
    return lambda *args, **kwargs: kernel(*args[:position], value, *args[position + 1 :], **kwargs)
