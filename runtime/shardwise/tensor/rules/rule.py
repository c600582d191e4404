"""What a rule is, and the three answers that it can give. `None` means that it has none."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from shardwise.tensor.aliasing import Involution
from shardwise.tensor.plan import Kernel
from shardwise.tensor.rules.call import Call
from shardwise.tensor.torch_private import Op, Overloads, schema

Names = Sequence[Hashable]


@dataclass(frozen=True)
class Labels:
    """A label for each dimension of each operand and output, as in `torch.einsum`.

    Dimensions with one label may be cut together, and the op run on the pieces. An output that
    lacks that label is then a pending sum. A dimension labelled `None` is needed whole.
    """

    operands: Sequence[Names]
    outputs: Sequence[Names]
    linear: bool = False  # op(a + b) == op(a) + op(b), in all of the operands at once
    addends: tuple[int, ...] = ()  # operands added to a pending sum, which one rank must add
    ignores_values: bool = False  # only the operand's shape and dtype are used
    shape_argument: int | None = None  # where the output's shape is passed: gets the piece's
    kernel: Kernel | None = None  # what to call on the pieces, if not the op
    flip: Involution | None = None  # a view is to be taken of a copy, with this applied
    warns: bool = False
    # If the kernel raises for some values: the operands that may hold them, numbers aside.
    checked: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Rewrite:
    """Compute the op by others: `function` gets its arguments, still sharded."""

    function: Kernel


@dataclass(frozen=True)
class Whole:
    """The op needs whole tensors by its nature, so gathering them deserves no warning."""

    overwrites: bool = False  # it does not read the operand that it writes to


Answer = Labels | Rewrite | Whole | None


@dataclass(frozen=True)
class Rule:
    """A function that says how some ops may be cut, as `rule` has declared it."""

    ops: tuple[Op, ...]
    answer: Callable[[Call], Answer]
    takes_scalars: bool


def rule(
    *ops: Op | Overloads, takes_scalars: bool = False
) -> Callable[[Callable[[Call], Answer]], Rule]:
    """Make a function the rule for `ops`. `aten.sum` stands for its overloads that take no out=.

    With `takes_scalars`, one answer serves for all values of the op's numbers.
    """
    overloads: list[Op] = []
    for op in ops:
        if isinstance(op, Overloads):
            each = [getattr(op, name) for name in op.overloads()]
            overloads += [overload for overload in each if not has_out(overload)]
        else:
            overloads.append(op)
    return lambda answer: Rule(tuple(overloads), answer, takes_scalars)


def has_out(op: Op) -> bool:
    return any(argument.is_out for argument in schema(op).arguments)


def may_overflow(call: Call) -> bool:
    """Whether arithmetic on an addend may leave the dtype's range, while the sum stays in it."""
    return any(spec.dtype == torch.float16 for spec in call.specs)


def each_dim(ndim: int, *whole: int) -> list[Hashable]:
    """A label of its own for each dimension, but for those that are needed `whole`."""
    needed = {dim % ndim for dim in whole} if ndim else set()
    return [None if dim in needed else dim for dim in range(ndim)]


def broadcast(shape: Sequence[int], to: Sequence[int], names: Names) -> list[Hashable]:
    """The labels of a tensor that is broadcast to the shape `to`, whose labels are `names`."""
    extra = len(to) - len(shape)
    return [names[extra + dim] if n == to[extra + dim] else None for dim, n in enumerate(shape)]
