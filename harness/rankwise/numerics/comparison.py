"""`compare`: the block in which a model and its reference are recorded, and what ends it."""

import math
import numbers
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType

from torch import nn
from torch.nn.parameter import is_lazy

from rankwise.numerics import carrying, internals, names, report, training
from rankwise.numerics.exchange import Exchange
from rankwise.numerics.points import Timeline
from rankwise.numerics.recorder import Naming, Recorder
from rankwise.numerics.records import Pass
from rankwise.numerics.search import Findings, Search
from rankwise.numerics.values import is_distributed
from rankwise.verdict.text import name_ranks


def compare(
    model: nn.Module | Sequence[nn.Module], reference: nn.Module, rtol: float | None = None
) -> AbstractContextManager[None]:
    """Find where a distributed model first stops adding up to its unsharded `reference`.

    Every rank enters the block, and runs both in it: the model on its own share of the batch, and
    the reference on all of it. Leaving the block raises `AssertionError` on every rank at the first
    output, gradient or parameter that differs. `model` is a list for a rank that has several stages
    of a pipeline. `rtol` replaces the tolerance that follows from the dtypes.
    """
    stages = list(model) if isinstance(model, list | tuple) else [model]
    for role, module in [*(("model", stage) for stage in stages), ("reference", reference)]:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"rankwise.compare got a {type(module).__name__} as the {role}. Pass an nn.Module."
            )
    if rtol is not None and not _is_tolerance(rtol):
        raise ValueError(
            f"rankwise.compare got rtol={rtol!r}. Pass a finite number from 0 up, or None for the "
            "tolerance of the dtypes."
        )
    modules = [stage for stage in stages if isinstance(stage, nn.Module)]
    return _Comparison(modules, reference, None if rtol is None else float(rtol))


class _Comparison:
    """The context manager that `compare` returns."""

    def __init__(
        self, stages: Sequence[nn.Module], reference: nn.Module, rtol: float | None
    ) -> None:
        self._stages, self._reference, self._rtol = stages, reference, rtol
        self._owner = stages[0] if stages else reference
        self._entered = False
        self._open: tuple[ExitStack, Exchange, Recorder, Recorder] | None = None

    def __del__(self) -> None:
        if not self._entered:
            warnings.warn(
                "rankwise.compare compared nothing, as it was never entered. "
                "Write `with rankwise.compare(model, reference):`.",
                stacklevel=2,
            )

    def __enter__(self) -> None:
        __tracebackhide__ = True
        self._entered = True
        if self._open is not None:
            raise RuntimeError("This rankwise.compare block is open already. Make another.")
        naming = _pair(self._stages, self._reference)
        model = Recorder(self._stages, naming, is_reference=False)
        reference = Recorder([self._reference], naming, is_reference=True)
        model.twin, reference.twin = reference, model
        exchange = Exchange("rankwise.compare", None, model.device)
        with ExitStack() as recording:
            recording.enter_context(internals.compiler_off())
            for recorder in (model, reference):
                recording.callback(recorder.stop)
                recorder.start()
            carrying.take_over(self._owner, self._reference, reference.history)
            model.history.carried = reference.history.carried
            self._open = recording.pop_all(), exchange, model, reference

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        if self._open is None:
            return
        recording, exchange, model, reference = self._open
        self._open = None
        recording.close()
        try:
            # A rank that has failed must not wait for the others, which may be waiting for it.
            if error is None:
                self._conclude(*self._search(exchange, model, reference))
        finally:
            model.values.clear()
            reference.values.clear()

    def _search(
        self, exchange: Exchange, model: Recorder, reference: Recorder
    ) -> tuple[Findings, Timeline]:
        __tracebackhide__ = True
        model.finish()
        reference.finish()
        if not reference.knows_its_past():
            idle_optimizers = training.live_optimizers(
                lambda each: model.is_new(each) or reference.is_new(each)
            )
            for optimizer in idle_optimizers:
                model.record_training(optimizer)
                reference.record_training(optimizer)
        with internals.plain_cpu_arithmetic():
            shared = exchange.share((model.history, reference.history, self._rtol))
            models, references, rtols = zip(*shared, strict=True)
            if len(set(rtols)) > 1:
                raise ValueError(
                    f"The ranks gave rankwise.compare different values of rtol: {set(rtols)}. "
                    "Pass the same on each."
                )
            for role, histories in (("model", models), ("reference", references)):
                idle = [rank for rank, history in enumerate(histories) if not history.called]
                if idle:
                    raise RuntimeError(
                        f"rankwise.compare has nothing to compare: the {role} was not called on "
                        f"{name_ranks(idle)}, or gave no tensor. Call both inside the block, on "
                        f"every rank, as {role}(...) and not {role}.forward(...)."
                    )
            timeline = Timeline(models, references)
            search = Search(timeline, exchange, self._rtol, model.values, reference.values)
            findings = search.run()
        errors = {} if report.unequal_steps(timeline) else findings.errors
        carrying.leave(self._owner, self._reference, reference.history, errors)
        return findings, timeline

    def _conclude(self, findings: Findings, timeline: Timeline) -> None:
        __tracebackhide__ = True
        if findings.failures:
            raise AssertionError(report.describe_failure(findings, timeline))
        if report.unequal_steps(timeline):
            raise AssertionError(report.describe_unequal_steps(findings, timeline))

        left_out = timeline.left_out
        if any(history.compiled for history in timeline.models):
            left_out["torch.compile"] = "compiled modules ran eagerly, so that hooks could see them"
        for point, agreed in findings.agreed:
            if not point.name and report.leaves_addends(point, agreed):
                left_out[point.subject] = "it agrees only once added up: is an all-reduce missing?"
        if not any(point.kind in (Pass.FORWARD, Pass.BACKWARD) for point, _ in findings.agreed):
            raise RuntimeError(
                "rankwise.compare could compare no output and no gradient. Give the modules "
                f"the reference's names and results. {report.describe_left_out(left_out)}"
            )
        if left_out:
            warnings.warn(report.describe_left_out(left_out), stacklevel=3)


def _is_tolerance(rtol: object) -> bool:
    if isinstance(rtol, bool) or not isinstance(rtol, numbers.Real):
        return False
    return 0 <= float(rtol) < math.inf


def _pair(stages: Sequence[nn.Module], reference: nn.Module) -> Naming:
    """Refuse two models that cannot be told apart, or that have nothing in common."""
    __tracebackhide__ = True
    modules = [pair for stage in stages for pair in names.named_modules(stage)]
    parameters = list(names.named_parameters(modules))
    their_modules = list(names.named_modules(reference))
    theirs = dict(names.named_parameters(their_modules))
    trained = {id(parameter) for parameter in theirs.values() if parameter.requires_grad}
    shared = {id(module) for _, module in modules} & {id(module) for module in reference.modules()}
    if id(reference) in shared or any(id(parameter) in trained for _, parameter in parameters):
        raise ValueError(
            "The model and the reference share parameters, so they cannot differ. Make the "
            "reference with copy.deepcopy, before the model is wrapped or sharded."
        )
    for name, parameter in theirs.items():
        if is_distributed(parameter):
            raise ValueError(
                f"The reference's {name} is a {type(parameter).__name__}, but the reference must "
                "be unsharded. Call rankwise.compare(model, reference), in that order."
            )

    naming = Naming(
        names.first_names(their_modules),
        names.first_names(theirs.items()),
        {name: tuple(each.shape) for name, each in theirs.items() if not is_lazy(each)},
        frozenset(shared),
    )
    ours = [name for name, _ in (*modules, *parameters) if name]
    expected = [name for name in (*naming.modules, *naming.parameters) if name]
    has_submodules = len(naming.modules) > 1 or any(name for name, _ in modules)
    if has_submodules and set(ours).isdisjoint(expected):
        raise ValueError(
            f"The model and the reference share no names: the model has {ours[:3]}, and the "
            f"reference {expected[:3]}. rankwise.compare pairs them by name, so pass the modules "
            "that correspond."
        )
    return naming
