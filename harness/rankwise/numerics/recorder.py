"""Records one model's outputs, gradients and parameters on one rank, through hooks."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankwise.numerics import internals, masks, names, sensitivity, training
from rankwise.numerics.distance import as_real, magnitude
from rankwise.numerics.records import History, Pass, Record, Rule, Step
from rankwise.numerics.values import Declared, Unreadable, checksum, read, tensors_in


@dataclass(frozen=True)
class Naming:
    """The reference's first name for each of its names. Both models are recorded under those."""

    modules: Mapping[str, str]
    parameters: Mapping[str, str]
    shapes: Mapping[str, tuple[int, ...]]  # of the reference's parameters
    shared: frozenset[int]  # the ids of modules that belong to both models


@dataclass(frozen=True)
class _Call:
    """A module's call that has not returned yet."""

    name: str
    load: int
    precision: torch.dtype


class Recorder:
    """Copies values to the CPU as they appear. It never communicates."""

    def __init__(self, roots: Sequence[nn.Module], naming: Naming, *, is_reference: bool) -> None:
        self.history = History()
        self.values: list[torch.Tensor] = []
        self.twin: Recorder | None = None
        self._trees = [list(names.named_modules(root)) for root in roots]
        self._naming, self._is_reference = naming, is_reference
        self._hooks = ExitStack()
        self._thread = threading.current_thread()
        self._first_parameters = list(self._parameters())
        self._modules: dict[int, tuple[str, frozenset[str]]] = {}
        self._stack: list[_Call] = []
        self._probing = False
        self._random_state: list[torch.Tensor] = []
        self._backward_order: dict[str, None] = {}
        self._hooked: set[int] = set()
        self._latest: dict[tuple[str, int], Record] = {}  # of each parameter
        self._meshes = internals.Meshes()
        self._has_optimizer = self._finished = False
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # met so far
        self._remembered: set[str] = set()  # the parameters whose earlier steps are recorded
        self._begin_step()
        self.device = next((p.device for _, p in self._first_parameters), torch.device("cpu"))

    def start(self) -> None:
        self._record_parameters(Pass.START)
        for tree in self._trees:
            self._follow_modules(tree)
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))

    def stop(self) -> None:
        self._hooks.close()

    def finish(self) -> None:
        self._finished = True  # nothing will change the values any more, so they need no copy
        self._end_step()

    def holds(self, optimizer: torch.optim.Optimizer) -> list[tuple[str, dict[str, Any]]]:
        """The names of our parameters that the optimiser steps, each with its group."""
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        ours = [*self._first_parameters, *self._parameters()]
        return [
            (name, groups[id(parameter)]) for name, parameter in ours if id(parameter) in groups
        ]

    # Steps before the block

    def is_new(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it holds a parameter of ours, and has not stepped in the block."""
        return optimizer not in self._optimizers and bool(self.holds(optimizer))

    def knows_its_past(self) -> bool:
        trained = {name for name, parameter in self._first_parameters if parameter.requires_grad}
        return bool(self.history.carried) or trained <= self._remembered

    def record_training(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep what the optimiser remembers of our gradients, before a step overwrites it."""
        if not self.is_new(optimizer):
            return
        self._optimizers.add(optimizer)
        self.history.trained |= bool(training.steps_of(optimizer))
        if self.history.carried:
            return
        groups = dict(self.holds(optimizer))
        for name, parameter in reversed(self._first_parameters):
            state = optimizer.state.get(parameter)
            if state and name in groups and name not in self._remembered:
                # A state that cannot be read explains no difference, so nothing passes by it.
                with suppress(Unreadable), internals.outside_dispatch_modes():
                    self._record_state(name, optimizer, groups[name], state)

    def _record_state(
        self,
        name: str,
        optimizer: torch.optim.Optimizer,
        group: Mapping[str, Any],
        state: Mapping[str, Any],
    ) -> None:
        adaptive = training.squared_gradients(optimizer, group, state)
        linear = training.momentum(optimizer, group, state)
        if adaptive is not None:
            tensor, past = adaptive
            squares, declared = read(tensor, copy=False, meshes=self._meshes)
            sizes = (as_real(squares) / past.gathered).sqrt_()
            if squares.is_complex():
                sizes = torch.view_as_complex(sizes)
            record = replace(self._keep(name, sizes, declared), training=past)
            self.history.steps[0].records[Pass.EARLIER].append(record)
            self._remembered.add(name)
        elif linear is not None:
            tensor, rate = linear
            values, _ = read(tensor, copy=False, meshes=self._meshes)
            self.history.strides[name] = rate * magnitude(as_real(values))
            self._remembered.add(name)

    # Steps

    def _begin_step(self) -> None:
        self._step = Step()
        self.history.steps.append(self._step)
        self._runs = 0
        self._calls: Counter[str] = Counter()
        self._gradients: dict[str, list[Record]] = {}
        self._backward_order.clear()

    def _end_step(self) -> None:
        """Parameters are read this late, as they may be gathered or cast after `step()` returns."""
        self._record_gradients(None)
        last_to_first = reversed(self._gradients)
        order = dict.fromkeys([*self._backward_order, *last_to_first])
        self._step.records[Pass.BACKWARD] = [
            record for name in order for record in self._gradients.get(name, ())
        ]
        self._record_parameters(Pass.UPDATE)
        position = {name: index for index, name in enumerate(order)}
        self._step.records[Pass.UPDATE].sort(key=lambda record: position.get(record.name, 0))

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        held = {name for name, _ in self.holds(optimizer)}
        if held:
            self.record_training(optimizer)
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        if not has_closure:  # which has yet to compute the gradients
            self._record_gradients(held)

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        held = self.holds(optimizer)
        if held:
            self._record_gradients({name for name, _ in held})
            self._has_optimizer = self._step.stepped = True
            self._step.indirect = False
            linear = isinstance(optimizer, torch.optim.SGD)
            for name, group in held:
                self._step.rules[name] = Rule(float(group.get("lr") or 0), linear)
        elif threading.current_thread() is not self._thread:
            return  # thread ranks share torch's global hooks, so this is another rank's step
        elif self._runs and not self._has_optimizer and self.twin is not None:
            trainable = any(parameter.requires_grad for _, parameter in self._first_parameters)
            # A frozen stage of a pipeline has no optimiser, and keeps step with the reference.
            if not trainable or not self.twin.holds(optimizer):
                self._step.stepped = True
                self._step.indirect = trainable

    # Parameters

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Looked up each time, since sharding runtimes swap them."""
        seen = set()
        for tree in self._trees:
            for name, parameter in names.named_parameters(tree):
                paired = self._naming.parameters.get(name)
                if paired is None:
                    self.history.left_out[name] = "the reference has no parameter of this name"
                if (paired or name, id(parameter)) not in seen:
                    seen.add((paired or name, id(parameter)))
                    yield paired or name, parameter

    def _record_parameters(self, kind: Pass) -> None:
        copies: Counter[str] = Counter()  # a model that failed to tie two weights has both
        for name, parameter in self._parameters():
            key = name, copies[name]
            copies[name] += 1
            record = self._record(name, parameter, self._latest.get(key))
            if record is not None:
                self._step.moved |= record is not self._latest.get(key, record)
                self._latest[key] = record
                self._step.records[kind].append(record)

    def _record_gradients(self, chosen: set[str] | None) -> None:
        wanted = {name for name, _ in self._first_parameters} if chosen is None else chosen
        wanted -= self._gradients.keys()
        if not wanted:
            return
        first = dict(self._first_parameters)
        current = [(name, parameter) for name, parameter in self._parameters() if name in wanted]
        still_held = {id(parameter) for _, parameter in current}
        for name, parameter in current:
            if id(first.get(name, parameter)) not in still_held and parameter.grad is None:
                parameter = first[name]  # FSDP2 leaves a gathered stand-in after a forward
            if parameter.grad is not None:
                record = self._record(name, parameter.grad)
            else:
                record = self._record_absence(name, parameter)
            self._gradients.setdefault(name, []).extend([record] if record else [])

    def _record_absence(self, name: str, parameter: torch.Tensor) -> Record | None:
        like = self._latest.get((name, 0))
        if like is None:
            return None
        if like.declared is None and not hasattr(parameter, "placements"):
            like = replace(like, shape=tuple(parameter.shape))
        return Record(name, None, like.shape, like.dtype, like.declared)

    def _follow_gradients(self) -> None:
        for name, parameter in self._parameters():
            if parameter.requires_grad and parameter.is_leaf and id(parameter) not in self._hooked:
                self._hooked.add(id(parameter))

                def note(_: torch.Tensor, name: str = name) -> None:
                    self._step.backward = True
                    self._backward_order.setdefault(name)

                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(note))

    # Outputs

    def _follow_modules(self, tree: Sequence[tuple[str, nn.Module]]) -> None:
        # Not bound methods, as a deep copy of the model would then copy all that was recorded.
        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if id(module) in self._modules and not internals.in_backward():
                self._enter(module, (args, kwargs))

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if id(module) in self._modules and not internals.in_backward():
                self._leave(module, output)

        held: dict[str, set[str]] = {}
        for parameter, _ in names.named_parameters(tree):
            owner = parameter
            while owner:
                owner = names.owner_of(owner)
                held.setdefault(owner, set()).add(parameter)

        for name, module in tree:
            self.history.compiled |= internals.is_compiled(module)
            self.history.kinked |= sensitivity.has_kink(module)
            if id(module) in self._modules or id(module) in self._naming.shared:
                continue
            if isinstance(module, torch.jit.ScriptModule):
                self.history.left_out[f"{name} output"] = "TorchScript runs no hooks"
                continue
            paired = self._naming.modules.get(name, name)
            self._modules[id(module)] = paired, frozenset(held.get(name, ()))
            self._hooks.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            self._hooks.enter_context(module.register_forward_hook(after, always_call=True))

    def _enter(self, module: nn.Module, arguments: object) -> None:
        inputs = [tensor for _, tensor in tensors_in(arguments)]
        if not self._stack:
            self._begin_run()
        load = inputs[0].numel() if inputs and not inputs[0].is_nested else 1
        name, _ = self._modules[id(module)]
        self._stack.append(_Call(name, load, sensitivity.precision_of_call(module, inputs)))

    def _begin_run(self) -> None:
        self._probing = internals.probing_shapes()
        if self._probing:
            return
        if self._step.stepped:
            self._end_step()
            self._begin_step()
        self._runs += 1
        self._calls.clear()
        self._random_state = sensitivity.random_state(self.device)
        if self._is_reference:
            self._follow_gradients()

    def _leave(self, module: nn.Module, output: object) -> None:
        name, parameters = self._modules[id(module)]
        if not self._stack or self._stack[-1].name != name:
            return  # a hook before ours raised
        call = self._stack.pop()
        wrapped = bool(self._stack) and self._stack[-1].name == name
        if self._probing or wrapped:
            return
        tensors = tensors_in(output)
        if self._is_reference and not self._stack:
            kinks = sensitivity.count_kinks([tensor for _, tensor in tensors])
            self._step.kinks = max(self._step.kinks, kinks)
        if name not in self._naming.modules:
            return

        state = sensitivity.random_state(self.device)
        with internals.outside_dispatch_modes():
            random = not all(map(torch.equal, state, self._random_state))
        self._random_state = state
        for path, tensor in tensors:
            record = self._record(name, tensor, label=f"{name} output{path}".lstrip())
            if record is not None:
                record = replace(
                    self._with_masks(record),
                    path=path,
                    call=self._calls[name],
                    run=self._runs - 1,
                    load=call.load,
                    precision=sensitivity.least_precise([call.precision, tensor.dtype]),
                    random=random,
                    parameters=parameters,
                )
                self._step.records[Pass.FORWARD].append(record)
        self._calls[name] += 1

    def _with_masks(self, record: Record) -> Record:
        if record.slot is None or record.norm < masks.LEAST or not record.dtype.is_floating_point:
            return record
        with internals.outside_dispatch_modes():
            values = as_real(self.values[record.slot])
            mask = masks.threshold(values)
            if math.isinf(mask):
                return record
            return replace(record, mask=mask, norm=magnitude(masks.without(values, mask)))

    def _record(
        self, name: str, tensor: torch.Tensor, earlier: Record | None = None, label: str = ""
    ) -> Record | None:
        """Keep the values, unless they are still those of an `earlier` record."""
        if isinstance(tensor, nn.UninitializedParameter):
            self.history.left_out[name] = "it was not initialised when the block began"
            return None
        try:
            values, declared = read(tensor, copy=not self._finished, meshes=self._meshes)
        except Unreadable as error:
            self.history.left_out[label or name] = f"it is {error}"
            return None
        with internals.outside_dispatch_modes():
            before = None if earlier is None or earlier.slot is None else self.values[earlier.slot]
            if before is not None and before.dtype == values.dtype and torch.equal(before, values):
                return earlier
            return self._keep(name, values, declared)

    def _keep(self, name: str, values: torch.Tensor, declared: Declared | None) -> Record:
        self.values.append(values)
        record = Record(name, len(self.values) - 1, tuple(values.shape), values.dtype, declared)
        if not self._is_reference:
            is_whole = declared is None and self._naming.shapes.get(name) == record.shape
            return replace(record, checksum=checksum(values)) if is_whole else record
        real = as_real(values)
        norm = float(torch.linalg.vector_norm(real))
        some = real.flatten()[:: real.numel() // 61 + 1].contiguous()
        return replace(
            record,
            norm=norm if math.isfinite(norm) else magnitude(real),
            has_nan=math.isnan(norm),
            sample=checksum(some),
        )
