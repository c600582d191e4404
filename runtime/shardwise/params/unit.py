"""A unit: the hooks that make a module's parameters whole while it runs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise.params.backward import Backward
from shardwise.params.bucket import Bucket
from shardwise.params.forward import Forward
from shardwise.params.full import full_params
from shardwise.params.gradients import Reducer
from shardwise.params.members import Members
from shardwise.params.nested import map_leaves
from shardwise.params.rows import row_layout
from shardwise.params.schedule import Schedule, Scheduled
from shardwise.params.stand_ins import StandIns, fetched
from shardwise.params.torch_private import outside_transforms
from shardwise.tensor.function import Function
from shardwise.tensor.torch_private import in_backward

_ATTRIBUTE = "_shardwise_units"


@dataclass(eq=False)
class _Call:
    """What the hook after a forward must undo, however far the hook before it got."""

    scheduled: bool = False
    forward: Forward | None = None
    stand_ins: list[StandIns] = field(default_factory=list)


class Unit:
    """Runs one bucket. A module has a unit for each dtype, or one with no bucket."""

    def __init__(
        self, module: nn.Module, bucket: Bucket | None, cast: torch.dtype | None, members: Members
    ) -> None:
        self.bucket = bucket
        self.reducer = None if bucket is None else Reducer(bucket)
        self.schedule = Schedule()
        self.inner: Sequence[Scheduled] = []
        self.within: Sequence[Unit] = []  # those of the modules within this one
        on_mesh = bucket is not None and bucket.options.grid is not None
        self._stand_ins = StandIns(bucket, self.start) if bucket and on_mesh else None
        self._is_held = False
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

    @property
    def _is_in_use(self) -> bool:
        return bool(self._calls or self._in_backward or self._is_held)

    def start(self) -> Forward | None:
        if self.bucket is None or self.reducer is None or self.bucket.summoned():
            return None
        if self._is_held and not torch.is_grad_enabled():
            return None
        full = full_params(self.bucket)
        return Forward(Backward(self.bucket, self.reducer, full, self._in_backward))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Make the parameters whole for a method other than forward, which may call any layer."""
        forward = None if self._is_held else self.start()
        if forward is None:
            yield
            return
        forward.state.bucket.install(forward, forward.lend())
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            forward.state.bucket.uninstall(forward)
            forward.end_loan()

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._before)(module, args, kwargs)
        call = _Call()
        self._calls.append(call)
        with outside_transforms():
            self._install_stand_ins(call)
            self._install(call)
        return None if self._cast is None else map_leaves(self._cast_input, (args, kwargs))

    def _install_stand_ins(self, call: _Call) -> None:
        for unit in self.within:
            stand_ins = unit._stand_ins
            if stand_ins is None or stand_ins.installed or unit._is_in_use:
                continue
            if unit.bucket is not None and not unit.bucket.summoned():
                call.stand_ins.append(stand_ins)
                stand_ins.install()

    def _install(self, call: _Call) -> None:
        if not in_backward():
            self._members.check()
            self.schedule.enter()
            call.scheduled = True
            call.forward = self.schedule.fetch(self)
        elif self._in_backward:
            # A checkpoint is recomputing, with the parameters that backward has installed.
            self._in_backward[-1].lent = True
        else:
            forward = self.start()
            if forward is not None:
                forward.wait()
            call.forward = forward

        if call.forward is not None:
            call.forward.install(call)
        elif self.bucket is not None and not (self._in_backward or self._is_held):
            self.bucket.install(call, _summoned_for_compute(self.bucket))

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._after)(module, args, output)
        if not self._calls:  # an earlier hook raised
            return None
        call = self._calls.pop()
        try:
            if call.stand_ins:  # a module may return a weight itself
                output = map_leaves(fetched, output)
            if self.bucket is not None:
                self.bucket.uninstall(call)
                if call.forward is not None:
                    free = call.scheduled and self.bucket.options.frees_after_forward
                    output, differentiable = call.forward.finish(output, free=free)
                    if differentiable and call.scheduled:
                        self.schedule.expect_backward(self, call.forward)
            return output
        finally:
            with contextlib.ExitStack() as undo:  # all of it, even if a warning is an error
                if call.scheduled:
                    undo.callback(self.schedule.leave)
                for stand_ins in call.stand_ins:
                    undo.callback(stand_ins.uninstall)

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


class _Summoned(Function):
    """A summoned parameter, as forward is to see it."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, bucket: Bucket) -> torch.Tensor:
        layout = row_layout(parameter)
        gathered = layout.from_whole(parameter.detach())
        return layout.for_compute(
            gathered.to(bucket.options.device, bucket.compute_dtype).contiguous()
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "This forward ran inside summon_full_params, so its gradients cannot be averaged "
            "over the ranks. Train outside the block."
        )


def _summoned_for_compute(bucket: Bucket) -> list[torch.Tensor]:
    if not all(row_layout(p).summoned and row_layout(p).is_whole(p) for p in bucket.parameters):
        raise RuntimeError(
            "This module cannot run inside summon_full_params, as only some of its parameters "
            "are whole on this rank. Summon all of it, and with rank0_only=True run it on rank 0."
        )
    return [_Summoned.apply(parameter, bucket) for parameter in bucket.parameters]
