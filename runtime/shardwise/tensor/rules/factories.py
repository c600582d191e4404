"""Ops that make new values: constants in another tensor's image, and random numbers."""

import torch

from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Labels, Whole, each_dim, rule

aten = torch.ops.aten


@rule(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, takes_scalars=True)
def like(call: Call) -> Labels:
    names = each_dim(call.result.dim())
    return Labels([names], [names], ignores_values=True)


@rule(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full)
def new(call: Call) -> Labels:
    """Of the same shape, it lies as its model does."""
    model, made = call["self"], call.result
    names = each_dim(model.dim()) if model.shape == made.shape else [None] * model.dim()
    return Labels([names], [each_dim(made.dim())], ignores_values=True, shape_argument=1)


@rule(aten.new_empty_strided)
def gradient_buffer(call: Call) -> Labels:
    """Autograd copies a leaf's gradient into one of these, unless it can take the gradient itself.

    That depends on reference counts, and so on each rank's garbage collector. For ranks to agree,
    the copy must have the gradient's placements, pending sums included, and move nothing.
    """
    model, made = call["self"], call.result
    if (model.shape, model.dtype) != (made.shape, made.dtype):
        return Labels(
            [[None] * model.dim()], [[None] * made.dim()], ignores_values=True, shape_argument=1
        )
    names = each_dim(made.dim())
    return Labels([names], [names], linear=True, shape_argument=1, kernel=_new_empty)


def _new_empty(
    model: torch.Tensor, shape: list[int], stride: list[int], **options: object
) -> torch.Tensor:
    """An empty piece whose dimensions lie in memory in the order of the whole's `stride`."""
    order = sorted(range(len(shape)), key=lambda dim: -stride[dim])
    piece: torch.Tensor = aten.new_empty(model, [shape[dim] for dim in order], **options)
    return piece.permute([order.index(dim) for dim in range(len(shape))])


# A piece of a random tensor cannot be drawn without drawing all that comes before it.


@rule(
    aten.bernoulli_, aten.cauchy_, aten.exponential_, aten.geometric_, aten.log_normal_,
    aten.normal_, aten.random_, aten.uniform_,
)  # fmt: skip
def random_fill(call: Call) -> Whole:
    return Whole(overwrites=True)


@rule(aten.bernoulli, aten.native_dropout, aten.rand_like, aten.randint_like, aten.randn_like)
def random(call: Call) -> Whole:
    return Whole()
