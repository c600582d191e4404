"""Matrix products. `matmul`, `linear` and `einsum` reach us as these."""

import torch

from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Labels, broadcast, rule

aten = torch.ops.aten

# By the two factors' numbers of dimensions.
_EQUATIONS = (
    ((1, 1), "k", "k", ""),
    ((2, 1), "mk", "k", "m"),
    ((2, 2), "mk", "kn", "mn"),
    ((3, 3), "bmk", "bkn", "bmn"),
)


@rule(aten.dot, aten.mv, aten.mm, aten.bmm)
def product(call: Call) -> Labels:
    left, right, result = _equation(call)
    return Labels([left, right], [result])


@rule(aten.addmv, aten.addmm, aten.baddbmm)
def product_plus_bias(call: Call) -> Labels:
    left, right, result = _equation(call)
    bias = broadcast(call["self"].shape, call.result.shape, result)
    return Labels([bias, left, right], [result], addends=(0,))


def _equation(call: Call) -> tuple[str, str, str]:
    ndims = tuple(factor.dim() for factor in call.operands[-2:])
    return next(equation[1:] for equation in _EQUATIONS if equation[0] == ndims)
