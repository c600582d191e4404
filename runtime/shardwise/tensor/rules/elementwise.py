"""Ops that compute each element from the elements at the same place: casts and copies too."""

from collections.abc import Sequence

import torch

from shardwise.tensor.rules.call import Call, RejectedError
from shardwise.tensor.rules.rule import Labels, broadcast, each_dim, may_overflow, rule
from shardwise.tensor.torch_private import Op

aten = torch.ops.aten

# Element-wise, though torch does not tag them so.
_UNTAGGED = frozenset(
    """_to_copy copy fill zero floor_divide complex polar elu_backward hardshrink_backward
    hardsigmoid_backward hardswish hardswish_backward hardtanh_backward leaky_relu_backward
    mish_backward softplus_backward softshrink_backward _prelu_kernel""".split()  # noqa: SIM905
)
# How many tensors each linear op has. With fewer, it adds a number. With more, it multiplies by
# a tensor, and one inf in that would turn the zeros among the addends into nan.
_LINEAR_ARITHMETIC = frozenset({("add", 2), ("sub", 2), ("mul", 1), ("div", 1)})
_LINEAR_COPIES = frozenset({("copy", 2), ("neg", 1), ("clone", 1), ("_to_copy", 1), ("zero", 1)})


def covers(op: Op) -> bool:
    return (
        op.namespace == "aten"
        and torch.Tag.nondeterministic_seeded not in op.tags
        and (torch.Tag.pointwise in op.tags or is_elementwise(base_name(op)))
    )


def is_elementwise(name: str) -> bool:
    """Torch tags only some of the in-place and out= forms of an element-wise op, so go by name."""
    if name in _UNTAGGED:
        return True
    overloads = getattr(aten, name, None)
    return (
        overloads is not None
        and name not in ("max", "min", "equal")  # tagged, though they reduce
        and any(torch.Tag.pointwise in getattr(overloads, o).tags for o in overloads.overloads())
    )


def base_name(op: Op) -> str:
    """`add` for `aten.add_.Tensor`."""
    name: str = op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


@rule(takes_scalars=True)
def elementwise(call: Call) -> Labels:
    inputs = zip(call.specs, call.names, strict=True)
    shape = _common_shape([spec.shape for spec, name in inputs if not call.is_out(name)])
    if any(call.specs[n].shape != shape for n in call.written):
        raise RejectedError
    names = each_dim(len(shape))
    name = base_name(call.op).removeprefix("_foreach_")
    linear = _LINEAR_COPIES if may_overflow(call) else _LINEAR_COPIES | _LINEAR_ARITHMETIC
    return Labels(
        [broadcast(spec.shape, shape, names) for spec in call.specs],
        [names] * len(call.results),
        linear=(name, len(call.specs)) in linear
        and call.names[0] == "self"
        and not any(map(call.is_out, call.names))
        and call.get("rounding_mode") is None,
        checked=_integer_divisors(call, name),
    )


def _integer_divisors(call: Call, name: str) -> tuple[int, ...] | None:
    """The operands in which a zero raises, or None if the op is no division of integers."""
    if name not in ("floor_divide", "fmod", "remainder") and call.get("rounding_mode") is None:
        return None
    for spec, argument in zip(call.specs, call.names, strict=True):
        if spec.dtype.is_floating_point and not call.is_out(argument):
            return None
    return tuple(n for n, argument in enumerate(call.names) if argument == "other")


def _common_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    common = []
    for dim in range(-max(map(len, shapes), default=0), 0):
        lengths = {shape[dim] for shape in shapes if len(shape) >= -dim} - {1}
        if len(lengths) > 1:
            raise RejectedError
        common.append(lengths.pop() if lengths else 1)
    return tuple(common)
