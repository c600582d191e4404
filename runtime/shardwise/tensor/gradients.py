"""The differentiable ways into, out of and between placements.

Autograd sees whole tensors, so a gradient is right under any placements. These functions only
choose which, and translate at the border with each rank's plain tensors.
"""

from typing import Any

import torch

from shardwise.tensor import aliasing, collectives
from shardwise.tensor.function import Function
from shardwise.tensor.moves import move
from shardwise.tensor.placements import REPLICATE, Placements, Shard, reduced
from shardwise.tensor.spec import Spec, contiguous_stride
from shardwise.tensor.torch_private import not_compiled
from shardwise.tensor.wrapper import Wrapper, wrap


class Redistribute(Function):
    """The same values in new memory, under other placements."""

    @staticmethod
    @not_compiled
    def forward(ctx: Any, tensor: Wrapper, placements: Placements) -> Wrapper:
        ctx.spec, ctx.cls = tensor._spec, type(tensor)
        local = aliasing.read(tensor)
        moved = move(local, tensor._spec, placements)
        # Only a collective or a pending sum's zeros make new memory. A cut is a view.
        only_cut = all(
            old == new or (old == REPLICATE and isinstance(new, Shard))
            for old, new in zip(tensor._spec.placements, placements, strict=True)
        )
        spec = tensor._spec.copied(placements)
        return wrap(type(tensor), spec.laid_out(moved, copy=only_cut), spec)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _placed(grad, ctx.cls, ctx.spec), None


class FromLocal(Function):
    """A sharded tensor of each rank's `local`, which shares its memory."""

    @staticmethod
    @not_compiled
    def forward(ctx: Any, local: torch.Tensor, cls: type[Wrapper], spec: Spec) -> Wrapper:
        ctx.spec, ctx.cls = spec, cls
        return wrap(cls, local.detach(), spec)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ToLocal.apply(_placed(grad, ctx.cls, ctx.spec), False), None, None


class ToLocal(Function):
    """This rank's piece, as a view, or else a copy."""

    @staticmethod
    @not_compiled
    def forward(ctx: Any, tensor: Wrapper, copy: bool) -> torch.Tensor:
        ctx.spec, ctx.cls = tensor._spec, type(tensor)
        local = aliasing.read(tensor)
        return local.clone() if copy else local.view_as(local)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        spec: Spec = ctx.spec
        spec = spec.but(
            placements=reduced(spec.placements), stride=contiguous_stride(spec.shape), offset=0
        )
        local = MeanOfReplicas.apply(grad.resolve_conj().resolve_neg().contiguous(), spec)
        return FromLocal.apply(local, ctx.cls, spec), None


class MeanOfReplicas(Function):
    """Make a gradient the same on the ranks that hold the same piece.

    They may have used it differently, as with a batch each, and the program minimises the mean
    of their losses.
    """

    @staticmethod
    @not_compiled
    def forward(ctx: Any, grad: torch.Tensor, spec: Spec) -> torch.Tensor:
        ctx.spec = spec
        mean = grad
        for axis, placement in zip(spec.grid.axes, spec.placements, strict=True):
            if not isinstance(placement, Shard):
                # With bits to spare, the mean of equal gradients is exactly that gradient.
                wide = torch.float32 if grad.dtype.itemsize < 4 else torch.float64
                total = collectives.sum_all(mean.to(torch.promote_types(grad.dtype, wide)), axis)
                mean = total / axis.size
        return mean.to(grad.dtype)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return MeanOfReplicas.apply(grad, ctx.spec), None


def _placed(grad: torch.Tensor, cls: type[Wrapper], spec: Spec) -> Wrapper:
    """A gradient under the placements of its tensor. Each addend of a sum gets all of it."""
    if not isinstance(grad, Wrapper):
        grad = FromLocal.apply(grad, cls, Spec.like(grad, spec.grid))
    placed: Wrapper = Redistribute.apply(grad.resolve_conj(), reduced(spec.placements))
    return placed
