"""A unit: the hooks that make a module's parameters whole while it runs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise.params.backward import Backward, Node
from shardwise.params.bucket import Bucket, row_layout
from shardwise.params.forward import Forward
from shardwise.params.full import full_params
from shardwise.params.gradients import Reducer
from shardwise.params.members import Members
from shardwise.params.nested import map_leaves
from shardwise.params.schedule import Schedule, Scheduled
from shardwise.params.torch_private import in_backward

_ATTRIBUTE = "_shardwise_units"


@dataclass(eq=False)
class _Call:
    """What the hook after a forward must undo, however far the hook before it got."""

    scheduled: bool = False
    forward: Forward | None = None


class Unit:
    """Runs one bucket. A module has a unit for each dtype, or one with no bucket."""

    def __init__(
        self, module: nn.Module, bucket: Bucket | None, cast: torch.dtype | None, members: Members
    ) -> None:
        self.bucket = bucket
        self.reducer = None if bucket is None else Reducer(bucket)
        self.schedule = Schedule()
        self.inner: Sequence[Scheduled] = []
        self._cast = cast
        self._members = members
        self._calls: list[_Call] = []
        self._in_backward: list[Backward] = []
        # These enclose the module's other hooks, which may compute with its parameters.
        module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._after, always_call=True)
        vars(module).setdefault(_ATTRIBUTE, []).insert(0, self)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A sharded module cannot be copied or pickled, as this rank holds only part of it. "
            "Copy it before shard_module, or use full_state_dict."
        )

    def start(self) -> Forward | None:
        if self.bucket is None or self.reducer is None or self.bucket.summoned():
            return None
        full = full_params(self.bucket)
        return Forward(Backward(self.bucket, self.reducer, full, self._in_backward))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._before)(module, args, kwargs)
        call = _Call()
        self._calls.append(call)
        if not in_backward():
            self._members.check()
            self.schedule.enter()
            call.scheduled = True
            call.forward = self.schedule.fetch(self)
        elif self._in_backward:
            # A checkpoint is recomputing, with the parameters that backward has installed.
            self._in_backward[-1].lent = True
        elif (forward := self.start()) is not None:
            forward.wait()
            call.forward = forward

        if call.forward is not None:
            call.forward.install(call)
        elif self.bucket is not None and not self._in_backward:
            self.bucket.install(call, _summoned_for_compute(self.bucket))
        return None if self._cast is None else map_leaves(self._cast_input, (args, kwargs))

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._after)(module, args, output)
        if not self._calls:  # an earlier hook raised
            return None
        call = self._calls.pop()
        try:
            if self.bucket is not None:
                self.bucket.uninstall(call)
                if call.forward is not None:
                    free = call.scheduled and self.bucket.options.frees_after_forward
                    output, differentiable = call.forward.finish(output, free=free)
                    if differentiable and call.scheduled:
                        self.schedule.expect_backward(self, call.forward)
            return output
        finally:
            if call.scheduled:
                self.schedule.leave()

    def _cast_input(self, leaf: Any) -> Any:
        floating = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        return leaf.to(self._cast) if floating else leaf


def own_units(module: nn.Module) -> list[Unit]:
    units: list[Unit] = vars(module).get(_ATTRIBUTE, [])
    return units


def all_units(module: nn.Module) -> list[Unit]:
    """The units of the module and of those within it, outermost first."""
    return [unit for inner in module.modules() for unit in own_units(inner)]


def reducers(module: nn.Module) -> list[Reducer]:
    return [unit.reducer for unit in all_units(module) if unit.reducer is not None]


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Make backward passes keep their gradients on each rank, whole, instead of reducing them.

    The first backward after the block reduces them along with its own.
    """
    covered = reducers(module)
    debtors = {reducer: None for reducer in covered if reducer.owed}
    for reducer in covered:
        reducer.debtors = debtors
        reducer.deferring += 1
    try:
        yield
    finally:
        for reducer in covered:
            reducer.deferring -= 1


class _Summoned(Node):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "This forward ran inside summon_full_params, so its gradients cannot be averaged "
            "over the ranks. Train outside the block."
        )


def _summoned_for_compute(bucket: Bucket) -> list[torch.Tensor]:
    if not all(
        (layout := row_layout(p)).summoned and p.shape == layout.shape for p in bucket.parameters
    ):
        raise RuntimeError(
            "This module cannot run inside summon_full_params, as only some of its parameters "
            "are whole on this rank. Summon all of it, and with rank0_only=True run it on rank 0."
        )
    device, dtype = bucket.options.device, bucket.compute_dtype
    return [_Summoned.apply(parameter).to(device, dtype) for parameter in bucket.parameters]
