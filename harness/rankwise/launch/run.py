"""`rankwise.run`: a function on N ranks, from any process."""

import math
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from rankwise.launch import pickling, settings, snapshots
from rankwise.launch.attempt import Attempt
from rankwise.launch.failure import FailureAtPoint, RankFailure
from rankwise.launch.function_runner import Invocation, Surroundings
from rankwise.launch.function_sweep import sweep_function
from rankwise.launch.notes import add_note
from rankwise.launch.output import Live
from rankwise.launch.own_template import own_template
from rankwise.launch.plan import Plan, plans_for
from rankwise.launch.series import Variation
from rankwise.launch.supervisor import Audience
from rankwise.rank.messages import Job
from rankwise.rank.snapshots import Snapshot
from rankwise.verdict.events import PhaseEnded
from rankwise.verdict.injected import Target
from rankwise.verdict.text import paragraphs

Result = TypeVar("Result")


def run(
    fn: Callable[..., Result],
    *args: object,
    ranks: int = 2,
    backend: str = "gloo",
    device: str | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
    seed: int = 0,
    check: settings.Check = True,
    init: bool = True,
    nodes: int = 1,
    start: str = "fork",
    virtual_gpus: int = 0,
) -> list[Result]:
    """Call `fn(*args)` on each rank, with the default group ready; return results in rank order.

    Raises `RankFailure` unless every rank returns and their calls match. The function, arguments
    and results travel by cloudpickle, and the ranks are never forked from the caller.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"{fn!r} cannot be called. Pass the function, then its arguments.")
    arguments = {"device": device, "timeout": timeout, "check": check}
    arguments |= {"init": init, "nodes": nodes, "start": start}
    ends = call_on_ranks(
        fn, args, plan_for_call(ranks, backend, seed, virtual_gpus, arguments), seed
    )
    return [pickle.loads(end.payload) for end in ends if isinstance(end.payload, bytes)]


def plan_for_call(
    ranks: int, backend: str, seed: int, virtual_gpus: int, arguments: Mapping[str, object]
) -> Plan:
    """Check what `run` or `run_script` was given."""
    if not isinstance(seed, int):
        raise settings.SettingError(f"{seed!r} is not a seed. Use a whole number.")
    (plan,) = plans_for(settings.read_request([ranks], {"backend": [backend], **arguments}))
    return replace(plan, virtual_gpus=settings.read_virtual_gpus(virtual_gpus))


def call_on_ranks(
    fn: Callable[..., object],
    args: tuple[object, ...],
    plan: Plan,
    seed: int = 0,
    case: type | None = None,
    new_audience: Callable[[], Audience] = lambda: Audience(Live()),
    for_script: bool = False,
    name: str = "",
    replay: Target | None = None,
) -> list[PhaseEnded]:
    """How each rank's call ended, if no rank is at fault. `case` is the class, if `fn` runs one."""
    __tracebackhide__ = True
    settings.check_limit(plan.size, plan.backend)
    if plan.why_impossible:
        raise settings.SettingError(plan.why_impossible)
    fix = "Make that object inside the function instead."
    pickled = pickling.dumps((fn, args), "the function or an argument", fix)
    surroundings = _surroundings_of(case or fn)

    def run_attempt(variation: Variation) -> Attempt:
        job = Job(Invocation(surroundings, pickled), seed, injection=variation.injection)
        with own_template(plan.virtual_gpus, for_script) as template:
            crew = template.start_crew(plan.layout, surroundings, seed)
            attempt = Attempt(crew, job, plan.timeout, plan.check, new_audience())
            try:
                if case:
                    attempt.finish()
                elif for_script:  # one that failed has its exit steps to run
                    attempt.tear_down(briefly=True)
                else:  # a plain function has no teardown to wait for
                    attempt.await_ruling()
            except KeyboardInterrupt as stop:
                if plan.timeout == math.inf:  # then this is the only way out of a hang
                    _note_where_ranks_are(stop, attempt)
                raise
            finally:
                attempt.abandon()
                attempt.output.take()
            template.mention_slow_start()
        return attempt

    name = name or str(getattr(fn, "__name__", "the function"))
    outcome, remarks, story, target = sweep_function(run_attempt, seed, name, replay)
    seen = [remark for _, remark in remarks if isinstance(remark, Snapshot)]
    complaints = [snapshots.keep(snapshot, f"at {plan.size} ranks") for snapshot in seen]
    verdict = outcome.verdict
    if verdict:
        report = paragraphs(str(verdict), story)
        if target and for_script:
            raise FailureAtPoint(report, verdict.kind, verdict.blamed, target)
        raise RankFailure(report, verdict.kind, verdict.blamed)
    for complaint in filter(None, complaints):
        raise RankFailure(f"error: {complaint}", "error", range(plan.size))
    return list(outcome.ends_of("call").values())


def _note_where_ranks_are(stop: KeyboardInterrupt, attempt: Attempt) -> None:
    verdict = attempt.time_out().verdict
    if verdict:
        add_note(stop, verdict.body if verdict.kind == "timeout" else str(verdict))


def _surroundings_of(function: Any) -> Surroundings:
    while isinstance(function, partial):
        function = function.func
    here = Surroundings([os.path.abspath(entry) for entry in sys.path], os.getcwd(), sys.argv)
    name = getattr(function, "__module__", None)
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    by_value = name == "__main__" or name in cloudpickle.list_registry_pickle_by_value()
    return here if by_value or file is None else here._replace(module=name, file=file)
