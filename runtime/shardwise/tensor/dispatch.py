"""Where every op on a sharded tensor arrives: find its plan, and follow it."""

import cmath
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.tensor import batches, execution, keys, rules
from shardwise.tensor.aliasing import note_write
from shardwise.tensor.cache import PlanCache
from shardwise.tensor.grid import Grid
from shardwise.tensor.plan import OnPieces, OnWholes, Plan, Rewritten
from shardwise.tensor.planner import make_plan
from shardwise.tensor.torch_private import Op, not_compiled
from shardwise.tensor.wrapper import Wrapper, wrap


@not_compiled
def dispatch(
    cls: type[Wrapper],
    op: Op,
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    kwargs = kwargs or {}
    key, tensors, numbers = keys.describe(op, args, kwargs)
    first: Any = tensors[0]
    if type(first) is not cls:
        first = next(tensor for tensor in tensors if isinstance(tensor, Wrapper))
    grid: Grid = first._spec.grid
    plans: PlanCache[Plan] = grid.plans
    if numbers:
        by_type = plans.takes_scalars.get(id(op))
        if by_type is None:
            by_type = plans.takes_scalars[id(op)] = rules.takes_scalars(op)
        if not by_type:
            key += map(keys.concrete, numbers)
    plan = plans.entries.get(tuple(key))
    if plan is None:
        plans.misses += 1
        plan = make_plan(op, args, kwargs, tensors, grid)
        plans.add(tuple(key), plan)
    elif plan.direct is not None:
        # Most calls end here, so this repeats the simplest case of `on_pieces` without its frames.
        pieces = []
        for arg in args:
            pieces.append(arg._local if type(arg) is cls else arg)
        result = plan.kernel(*pieces, **kwargs)
        if not plan.written:
            return wrap(cls, result, plan.direct)
        note_write(first)
        return first

    if isinstance(plan, OnPieces) and plan.scales_partial and not all(map(_distributes, numbers)):
        plan = make_plan(op, args, kwargs, tensors, grid, keep_partial=False)
    meets_plain = grid.has_batches and not all(isinstance(tensor, Wrapper) for tensor in tensors)
    if meets_plain and not isinstance(plan, Rewritten):
        if batches.adds_penalty(op, tensors):
            return batches.add_penalty(op, args, kwargs)
        batches.require_replicated(op, tensors, grid)
    _warn_once(plan, grid)
    if isinstance(plan, OnPieces):
        result = execution.on_pieces(cls, plan, args, kwargs, tensors)
        if type(result) is cls and not meets_plain and _is_simple(plan, args, tensors):
            plan.direct = result._spec
        return result
    if isinstance(plan, OnWholes):
        return execution.on_wholes(cls, plan, args, kwargs, tensors)
    return plan.kernel(*args, **kwargs)


def _is_simple(plan: OnPieces, args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the op needs nothing but its positional operands' pieces, as they are."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, Wrapper)]
    return (
        not (plan.is_view or plan.scales_partial)
        and plan.written in ((), (0,))
        and plan.targets == tuple(spec.placements for spec in plan.operands)
        and len(sharded) == sum(isinstance(arg, Wrapper) for arg in args)
        and all(tensor._link is None for tensor in sharded)
    )


def _distributes(number: Any) -> bool:
    """Whether scaling each addend scales the sum. (5 + 0) / 0 is inf, but 5/0 + 0/0 is nan."""
    number = keys.concrete(number)
    return bool(number != 0 and cmath.isfinite(number))


def _warn_once(plan: Plan, grid: Grid) -> None:
    if plan.warning is not None and plan.warning not in grid.warned:
        grid.warned.add(plan.warning)
        warnings.warn(
            f"shardwise has no sharding rule for {plan.warning}, so every rank gathers the inputs "
            "and computes all of it. The result is right, but costs the whole tensor's memory.",
            stacklevel=3,
        )
