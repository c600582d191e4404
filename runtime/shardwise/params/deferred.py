"""Whole gradients that `no_sync` has kept. Each hangs on `.grad`, so `zero_grad` discards it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise.params.nested import map_leaves
from shardwise.params.torch_private import FOREACH_ZERO, as_plain_tensors, version
from shardwise.tensor import ShardedTensor, pieces

_ZEROING = (torch.Tensor.zero_, torch.zero_, FOREACH_ZERO)
_ALIASING = (torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


class IncompleteGrad(torch.Tensor):
    """A `.grad` that lacks what `no_sync` has kept. It has a class so that it sees writes.

    Its values cannot tell of them: it may be all zeros, or empty. What autograd adds to it does not
    pass through Python, and rightly leaves the kept gradient alone.
    """

    kept: list[torch.Tensor]  # one or none, in a list that aliases share

    @staticmethod
    def of(grad: torch.Tensor, kept: list[torch.Tensor]) -> "IncompleteGrad":
        incomplete: IncompleteGrad
        if isinstance(grad, ShardedTensor):
            incomplete = pieces.alias(grad, _IncompleteShardedGrad)
        else:
            incomplete = grad.as_subclass(IncompleteGrad)
        incomplete.kept = kept
        return incomplete

    def plain(self) -> torch.Tensor:
        """The same values and memory, without this class."""
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        grads = [
            item
            for value in (*args, *kwargs.values())
            for item in (value if isinstance(value, list | tuple) else [value])
            if isinstance(item, IncompleteGrad) and getattr(item, "kept", None)
        ]
        with as_plain_tensors():
            before = [version(grad) for grad in grads]
            result = func(*args, **kwargs)
            if func in _ZEROING:
                for grad in grads:
                    grad.kept.clear()
            elif func in _ALIASING and grads:
                return cls.of(result, grads[0].kept)
            elif before != [version(grad) for grad in grads]:
                raise RuntimeError(
                    "This write to .grad missed the gradient that no_sync has kept, which is not "
                    "in it yet. Write after a backward outside no_sync, or scale the loss instead."
                )
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class _IncompleteShardedGrad(IncompleteGrad, ShardedTensor):
    """The same, under `mesh=`."""

    def plain(self) -> torch.Tensor:
        return pieces.alias(self, ShardedTensor)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def plain(leaf: Any) -> Any:
            return leaf.plain() if isinstance(leaf, cls) else leaf

        args, kwargs = map_leaves(plain, (args, kwargs or {}))
        return op(*args, **kwargs)


def keep(parameter: nn.Parameter, gradient: torch.Tensor) -> None:
    """Add a whole gradient to what is kept for the parameter."""
    grad = parameter.grad
    kept = grad.kept if isinstance(grad, IncompleteGrad) else []
    # A copy, as autograd may hand the same tensor to others.
    gradient = gradient.to(parameter.device, parameter.dtype, copy=not kept)
    if kept:
        kept[0].add_(gradient)
    else:
        grad = torch.zeros_like(parameter) if grad is None else grad
        parameter.grad = IncompleteGrad.of(grad, [gradient])


def take(parameter: nn.Parameter) -> torch.Tensor | None:
    """Remove and return what is kept for the parameter, whose `.grad` is then plain again."""
    grad = parameter.grad
    if not isinstance(grad, IncompleteGrad):
        return None
    parameter.grad = grad.plain()
    return grad.kept.pop() if grad.kept else None
