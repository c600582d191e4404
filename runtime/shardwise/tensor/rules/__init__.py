"""Sharding rules. To add one, write a function under `@rule(...)` in the module of its kind."""

from types import MappingProxyType

import torch

from shardwise.tensor import torch_private
from shardwise.tensor.rules import (
    elementwise,
    factories,
    layers,
    matmuls,
    optimisers,
    reductions,
    scaling,
    views,
)
from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Answer, Rewrite, Rule
from shardwise.tensor.torch_private import Op

_MODULES = (elementwise, factories, layers, matmuls, optimisers, reductions, scaling, views)
_RULES = MappingProxyType(
    {
        op: rule
        for module in _MODULES
        for rule in vars(module).values()
        if isinstance(rule, Rule)
        for op in rule.ops
    }
)


def consult(call: Call) -> Answer:
    """How an op may be computed on pieces, or None if nothing is known."""
    op = call.op
    if op.namespace in ("c10d", "_c10d_functional"):
        raise TypeError(
            f"{op} got a ShardedTensor, which is one tensor for all ranks. "
            "Use its redistribute(), or pass its to_local()."
        )
    decomposition = torch_private.decomposition(op)
    if decomposition is not None:
        return Rewrite(decomposition)
    rule = _rule_for(op)
    return None if rule is None else rule.answer(call)


def takes_scalars(op: Op) -> bool:
    """Whether the op's numbers are operands, whose values cannot change how it is computed."""
    rule = _rule_for(op)
    return rule is not None and rule.takes_scalars


def _rule_for(op: Op) -> Rule | None:
    if op in _RULES:
        return _RULES[op]
    if torch.Tag.inplace_view in op.tags:
        return views.resizes
    if op.is_view:
        return views.any_view
    if elementwise.covers(op):
        return elementwise.elementwise
    if optimisers.covers(op):
        return optimisers.foreach
    return None
