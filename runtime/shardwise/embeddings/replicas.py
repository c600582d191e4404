"""Averages the gradients of parameters that every rank holds whole: the processors'."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwise import comm
from shardwise.tensor.function import Function


def with_mean_gradients(
    parameters: Sequence[Tensor], group: dist.ProcessGroup | None
) -> Sequence[Tensor]:
    """Stand-ins for `parameters`, whose gradients reach them averaged, in one all-reduce."""
    if not parameters:
        return ()
    return tuple(_MeanGradients.apply(group, *parameters))


class _MeanGradients(Function):
    """The identity, whose backward averages over the ranks."""

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup | None, *parameters: Tensor) -> Any:
        ctx.group, ctx.parameters = group, parameters
        ctx.set_materialize_grads(False)
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        parameters: Sequence[Tensor] = ctx.parameters
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters), torch.float32)
        # A rank may have no gradient for a parameter, so it must be told if others have, and
        # whether theirs are sparse.
        flags = [[grad is not None, grad is not None and not grad.is_sparse] for grad in grads]
        pieces = [parameters[0].new_tensor(flags, dtype=dtype).flatten()]
        for parameter, grad in zip(parameters, grads, strict=True):
            dense = torch.zeros_like(parameter) if grad is None else grad.to_dense()
            pieces.append(dense.flatten())
        mean = comm.all_reduce(torch.cat(pieces), ctx.group).wait() / dist.get_world_size(ctx.group)
        votes, *means = mean.split([len(piece) for piece in pieces])
        found: list[Tensor | None] = [None]
        for parameter, flat, (used, any_dense) in zip(
            parameters, means, votes.view(-1, 2).tolist(), strict=True
        ):
            grad = flat.view(parameter.shape).to(parameter.dtype)
            found.append(None if not used else grad if any_dense else grad.to_sparse(1))
        return tuple(found)
