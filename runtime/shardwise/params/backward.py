"""What a unit does in backward, as three kinds of node in the autograd graph.

    shards -> Collect -> Gather -> the module's own ops -> Output
                            `-------------- token -----------'

Autograd runs them from right to left. `Output` restores the whole parameters, `Gather` frees them
and starts the reduction, and `Collect` waits for it and hands the shards their gradients.

Autograd always runs the newest node that is ready, and three things rest on that. Every rank issues
its collectives in one order. `Gather` runs after all of the module's ops, even frozen ones. And a
`Collect` that was made a unit early runs a unit late, so the reduction overlaps compute.
The token makes a rank reach `Gather` even if it used none of the parameters.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.params.bucket import Bucket
from shardwise.params.full import FullParams
from shardwise.params.gradients import Gradients, Reducer, add
from shardwise.params.torch_private import after_backward, version
from shardwise.tensor.function import Function


class Backward:
    """The state that one forward of a unit leaves for its backward.

    The graph holds this, so this holds no tensor that has a history: the cycle would leak.
    """

    def __init__(
        self, bucket: Bucket, reducer: Reducer, full: FullParams, running: list["Backward"]
    ) -> None:
        self.bucket = bucket
        self.full = full
        self.trainable = bucket.trainable()
        self.sinks: list[torch.autograd.graph.Node] = []  # each adds to a trainable shard's `.grad`
        self.next: Backward | None = None  # whose parameters to prefetch
        self.lent = False  # the whole parameters may be read where no `Output` would restore them
        self.in_forward = False  # a module may call backward in its own forward, and go on
        self._reducer = reducer
        self._running = running
        self._versions = self._shard_versions()
        self._leaves: list[torch.Tensor] = []
        self._reduction: Callable[[], Gradients] | None = None

    def begin(self) -> None:
        # With create_graph=True, the graph of the gradient saves the parameters too.
        self.lent |= torch.is_grad_enabled()
        if self._leaves:
            return
        if self._versions != self._shard_versions():
            raise RuntimeError(
                "A sharded parameter was modified in place between a forward and its backward, so "
                "the gradients would be wrong. Step the optimiser after backward."
            )
        after_backward(_Finally(self._clean_up))
        # A checkpoint inside the module runs its forward again, and must find whole parameters.
        # If it is reentrant, it leaves its gradients on these.
        self._leaves = self.full.tensors()
        for index in self.trainable:
            self._leaves[index].requires_grad_()
        self._running.append(self)
        self.bucket.install(self, self._leaves)
        if self.next is not None:
            self.next.full.prefetch()

    def reduce(self, gradients: Gradients) -> None:
        if self.trainable and torch.is_grad_enabled():
            raise RuntimeError(
                "The gradient of a sharded parameter cannot be differentiated. Use "
                "create_graph=True only in torch.autograd.grad, with respect to activations."
            )
        totals = self._totals(gradients)
        self._end()
        if self.trainable:
            self._reduction = self._reducer.start(self.trainable, totals, self.sinks)

    def collect(self) -> Gradients:
        reduction, self._reduction = self._reduction, None
        return [None] * len(self.trainable) if reduction is None else reduction()

    @property
    def device(self) -> torch.device:
        return self.bucket.options.device

    def token(self) -> torch.Tensor:
        # On the compute device, as autograd has a queue for each device and we need one order.
        return torch.empty(0, dtype=torch.float32, device=self.device)

    def _totals(self, gradients: Gradients) -> Gradients:
        """Add what a reentrant checkpoint has left, and give plain tensors."""
        layouts, totals = self.bucket.layouts(), []
        for index, gradient in zip(self.trainable, gradients, strict=True):
            total = None if gradient is None else layouts[index].from_compute(gradient)
            left = self._leaves[index].grad if self._leaves else None
            if left is not None:
                total = add(total, layouts[index].from_compute(left), self.device)
            totals.append(total)
        return totals

    def _end(self) -> None:
        if self._leaves:
            self._leaves = []
            self._running.remove(self)
            self.bucket.uninstall(self)
        if self.lent or self.in_forward:
            self.full.forget()
        else:
            self.full.free()

    def _clean_up(self) -> None:
        self._end()
        if self.next is not None:
            self.next._end()

    def _shard_versions(self) -> list[int]:
        return [version(parameter) for parameter in self.bucket.parameters]


class _Finally:
    """Runs once: when autograd calls it, or when a backward that failed drops it."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def __call__(self) -> None:
        while self._actions:
            self._actions.pop()()

    __del__ = __call__


class Collect(Function):
    """In backward, waits for the reduction and hands the shards their gradients."""

    @staticmethod
    def forward(ctx: Any, state: Backward, *shards: torch.Tensor) -> torch.Tensor:
        ctx.state = state
        return state.token()

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.state.collect()


class Gather(Function):
    """In backward, frees the whole parameters and starts to reduce their gradients."""

    @staticmethod
    def forward(
        ctx: Any, state: Backward, token: torch.Tensor, trainable: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        return state.token(), *trainable

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, torch.Tensor, None]:
        ctx.state.reduce(gradients[1:])
        return None, ctx.state.token(), None


class Output(Function):
    """In backward, restores the whole parameters before the module's own ops need them."""

    @staticmethod
    def forward(
        ctx: Any, state: Backward, token: torch.Tensor, output: torch.Tensor
    ) -> torch.Tensor:
        ctx.state = state
        ctx.set_materialize_grads(False)
        # Returned as it is, it would count as a view, which the caller may not write to.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.state.begin()
        return None, ctx.state.token(), gradient
