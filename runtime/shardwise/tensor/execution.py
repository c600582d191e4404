"""Follow a plan: move the operands, call the kernel, and wrap or store what it gives."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise.tensor import aliasing, torch_private
from shardwise.tensor.moves import from_first_rank, move
from shardwise.tensor.placements import Placements, reduced
from shardwise.tensor.plan import OnPieces, OnWholes, Plan
from shardwise.tensor.rules.call import flat_results, substitute
from shardwise.tensor.spec import Spec
from shardwise.tensor.wrapper import Link, Wrapper, wrap

Tensors = Sequence[torch.Tensor]


def on_pieces(
    cls: type[Wrapper],
    plan: OnPieces,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Tensors,
) -> Any:
    if plan.is_view:
        return _take_view(plan, args[0], args[1:], kwargs)
    pieces = _read_all(plan, tensors)
    # Two views of one base are stored in turn, or pushing the second would undo the first.
    apart = len(plan.written) > 1 and any(_link(tensors[n]) for n in plan.written)
    copied = set()
    for n, (spec, target) in enumerate(zip(plan.operands, plan.targets, strict=True)):
        moves = target != spec.placements
        if moves:
            twin = next(m for m in range(n + 1) if tensors[m] is tensors[n])
            shared = twin < n and plan.targets[twin] == target
            pieces[n] = pieces[twin] if shared else _moved(pieces[n], spec, target)
        if n in plan.written and (moves or apart):
            pieces[n] = pieces[n].clone()
            copied.add(n)
    result = _call(plan, args, kwargs, pieces)
    if not plan.written:
        locals_ = flat_results(result)
        outputs = zip(locals_, _confirmed(plan, locals_), strict=True)
        return _shaped_like(result, [spec and wrap(cls, local, spec) for local, spec in outputs])
    for n in plan.written:
        spec, tensor = plan.operands[n], tensors[n]
        if n in copied:
            _store(tensor, move(pieces[n], spec.but(placements=plan.targets[n]), spec.placements))
        elif isinstance(tensor, Wrapper):
            aliasing.note_write(tensor)
    return _shaped_like(result, [tensors[n] for n in plan.written])


def on_wholes(
    cls: type[Wrapper],
    plan: OnWholes,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Tensors,
) -> Any:
    wholes = _read_all(plan, tensors)
    for n, spec in enumerate(plan.operands):
        if n in plan.written and not plan.reads_written:
            wholes[n] = wholes[n].new_empty_strided(spec.shape, spec.dense_stride(spec.shape))
        elif isinstance(tensors[n], Wrapper):
            whole = move(wholes[n], spec, spec.replicated)
            wholes[n] = spec.laid_out(whole, copy=n in plan.written)
    with torch_private.lazy_marks_honoured():
        result = _call(plan, args, kwargs, wholes)
    _store_wholes(plan, tensors, wholes)
    originals = {id(wholes[n]): tensors[n] for n in plan.written}
    outputs = [
        originals[id(output)] if id(output) in originals else _wrap_whole(cls, plan, output)
        for output in flat_results(result)
    ]
    return _shaped_like(result, outputs)


def _take_view(plan: OnPieces, base: Wrapper, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    local, link, result = aliasing.read(base), base._link, None
    if plan.targets[0] == base._spec.placements and plan.flip is None:
        try:
            result = plan.kernel(local, *args, **kwargs)
        except (RuntimeError, ValueError):
            if (
                local.numel()
                and not torch_private.is_traced(local)
                and not local.untyped_storage().nbytes()
            ):
                raise RuntimeError(
                    "This ShardedTensor's memory was freed, as a sharded module's parameters are "
                    "after its forward. Return what the loss needs from that forward."
                ) from None
            # The whole tensor allows this view, so the piece lies in memory in another order.
            result = None
    if result is None:
        link = aliasing.Mirror(base, plan.targets[0], plan.flip)
        result = plan.kernel(link.local, *args, **kwargs)
    locals_ = flat_results(result)
    views = zip(locals_, _confirmed(plan, locals_), strict=True)
    return _shaped_like(
        result, [spec and aliasing.view_of(base, local, spec, link) for local, spec in views]
    )


def _moved(piece: torch.Tensor, spec: Spec, target: Placements) -> torch.Tensor:
    # A cut leaves gaps in memory, and some kernels trust that there are none where the whole
    # tensor has none: layer norm's backward, for one, with the statistics of its forward.
    moved = move(piece, spec, target)
    return moved if spec.is_expanded else spec.laid_out(moved, copy=False)


def _link(tensor: torch.Tensor) -> Link | None:
    return tensor._link if isinstance(tensor, Wrapper) else None


def _read_all(plan: Plan, tensors: Tensors) -> list[torch.Tensor]:
    for n in plan.written:
        link = _link(tensors[n])
        if link is not None:
            link.check_writable()
    return [aliasing.read(t) if isinstance(t, Wrapper) else t for t in tensors]


def _call(plan: Plan, args: Sequence[Any], kwargs: dict[str, Any], tensors: Tensors) -> Any:
    args, kwargs = substitute(args, kwargs, tensors)
    return plan.kernel(*args, **kwargs)


def _confirmed(plan: OnPieces, locals_: list[Any]) -> tuple[Spec | None, ...]:
    """The outputs' specs, set right by the first real result.

    Meta kernels know no device, and some give another dtype than the device's own kernel does.
    """
    if not plan.confirmed:
        outputs: list[Spec | None] = []
        for local, spec in zip(locals_, plan.outputs, strict=True):
            if local is None or spec is None:
                outputs.append(None)
            elif tuple(local.shape) == spec.local_shape():
                outputs.append(spec.but(dtype=local.dtype, device=local.device))
            else:
                raise RuntimeError(
                    f"A sharding rule is wrong: {spec.placements} of {spec.shape} is a piece of "
                    f"{spec.local_shape()} on this rank, but the op gave {tuple(local.shape)}."
                )
        plan.outputs, plan.confirmed = tuple(outputs), True
    return plan.outputs


def _shaped_like(result: Any, outputs: list[Any]) -> Any:
    if isinstance(result, tuple | list):
        remaining = iter(outputs)
        return type(result)(
            [next(remaining) for _ in part] if isinstance(part, list) else next(remaining)
            for part in result
        )
    return None if result is None else outputs[0]


def _store(tensor: torch.Tensor, piece: torch.Tensor) -> None:
    if isinstance(tensor, Wrapper):
        aliasing.store(tensor, piece)
    elif piece is not tensor:
        tensor.copy_(piece)


def _store_wholes(plan: OnWholes, tensors: Tensors, wholes: Tensors) -> None:
    for n in plan.written:
        if isinstance(tensors[n], Wrapper) and wholes[n].shape != tensors[n].shape:
            raise ValueError(
                f"The result has shape {tuple(wholes[n].shape)}, but out= is a ShardedTensor of "
                f"shape {tuple(tensors[n].shape)}, which cannot be resized. Pass one of the "
                "result's shape, or leave out= off."
            )
    for n in plan.written:
        spec, whole = plan.operands[n], wholes[n]
        if plan.is_random:
            spare = not plan.reads_written
            _store(tensors[n], from_first_rank(whole, spec, overwrite=spare))
        else:
            _store(tensors[n], move(whole, spec.but(placements=spec.replicated), spec.placements))


def _wrap_whole(cls: type[Wrapper], plan: OnWholes, whole: Any) -> Any:
    if not isinstance(whole, torch.Tensor) or whole.layout != torch.strided:
        return whole
    if whole.is_conj() or whole.is_neg():
        with torch_private.lazy_marks_honoured():
            whole = whole.resolve_conj().resolve_neg()
    first = plan.operands[0]
    if not plan.is_random:
        return wrap(cls, whole, Spec.like(whole, first.grid))
    # Ranks have different generators, and the unsharded program has one: the first rank's.
    placements = reduced(first.placements) if whole.shape == first.shape else None
    spec = Spec.like(whole, first.grid, placements)
    return wrap(cls, from_first_rank(whole, spec), spec)
