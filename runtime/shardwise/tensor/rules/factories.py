"""Ops that make new values: constants in another tensor's image, and random numbers."""

import torch

from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Labels, Whole, each_dim, rule

aten = torch.ops.aten


@rule(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, takes_scalars=True)
def like(call: Call) -> Labels:
    names = each_dim(call.result.dim())
    return Labels([names], [names], ignores_values=True)


@rule(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)
def new(call: Call) -> Labels:
    """Of the same shape, it lies as its model does. Autograd makes gradients' buffers this way."""
    model, made = call["self"], call.result
    same = model.shape == made.shape
    return Labels(
        [each_dim(model.dim()) if same else [None] * model.dim()],
        [each_dim(made.dim())],
        ignores_values=True,
        shape_argument=1,
        kernel=_new_empty if call.op == aten.new_empty_strided.default else None,
    )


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
