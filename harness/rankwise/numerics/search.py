"""Walks the points in order, with all ranks, up to the first that differs.

Each point is judged by one rank, to which the others send their pieces. All ranks then learn the
outcomes, so they take the same decisions and end with the same result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch

from rankwise.numerics import names, outcomes
from rankwise.numerics.distance import as_real
from rankwise.numerics.exchange import Exchange, Form
from rankwise.numerics.layouts import Places
from rankwise.numerics.outcomes import Agreed, Differs, Incomparable, Outcome, Values
from rankwise.numerics.points import Point, Timeline
from rankwise.numerics.records import Pass, Record, Rule
from rankwise.numerics.tolerance import MOST, Allowance, Tolerance

_ROUND_BYTES = 32 << 20  # of pieces under way at once, unless one point has more


@dataclass
class Findings:
    """What a search met, in order."""

    agreed: list[tuple[Point, Agreed]] = field(default_factory=list)
    # The first is the result. The others are later gradients, when it is only off by a factor.
    failures: list[tuple[Point, Differs | Incomparable]] = field(default_factory=list)
    # Of each parameter at the end of the block, if the search got there.
    errors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Task:
    """A point, and the rank that judges it."""

    point: Point
    allowance: Allowance
    judge: int

    def senders(self) -> Iterator[tuple[bool, int, list[Record]]]:
        """Whose records the judge needs, and whether they are the reference's."""
        yield True, self.judge, self.point.references[self.judge]
        if self.point.kind is Pass.FORWARD:
            for ranks in self.point.variants():
                if self.judge not in ranks:
                    yield True, ranks[0], self.point.references[ranks[0]]
        replicas = self.replicas()
        for rank, records in self.point.pieces.items():
            if rank not in replicas:
                yield False, rank, records

    def replicas(self) -> list[int]:
        """The other ranks whose values are the judge's own, and so need not be sent."""
        marks = {
            rank: [(record.checksum, record.dtype) for record in records]
            for rank, records in self.point.pieces.items()
            if all(record.checksum is not None for record in records)
        }
        own = marks.pop(self.judge, None)
        return [rank for rank, theirs in marks.items() if theirs == own]


class Search:
    """One rank's part in it. `model` and `reference` are the values that this rank recorded."""

    def __init__(
        self,
        timeline: Timeline,
        exchange: Exchange,
        rtol: float | None,
        model: Sequence[torch.Tensor],
        reference: Sequence[torch.Tensor],
    ) -> None:
        self._timeline, self._exchange = timeline, exchange
        self._model, self._reference = model, reference
        self._tolerance = Tolerance(rtol, timeline.references[0])
        self._findings = Findings()
        self._places: dict[str, Places] = {}
        self._previous: dict[str, Point] = {}  # of each parameter
        self._order = _order_of_use(timeline)
        # A loss that only the gradients can vouch for, and how many points had agreed before it.
        self._doubted: tuple[Point, Differs, int] | None = None

    def run(self) -> Findings:
        self._search_start()
        if self._findings.failures:
            return self._findings
        passes = [Pass.FORWARD, Pass.BACKWARD, Pass.UPDATE]
        for step, kind in product(range(self._timeline.steps), passes):
            if kind is Pass.FORWARD and self._tolerance.drift > MOST:
                self._timeline.left_out[f"step {step + 1} and later"] = (
                    "rounding has taken the parameters too far apart to tell a bug from it. Take "
                    "fewer steps, or first give the reference the model's state"
                )
                break
            self._search_pass(self._timeline.points(step, kind))
            if kind is Pass.BACKWARD or self._findings.failures:
                self._settle_loss()
            if self._findings.failures:
                break
        else:
            self._findings.errors = self._tolerance.errors
        return self._findings

    def _search_start(self) -> None:
        """The error of earlier gradients, if they agree, says how far off parameters may be."""
        findings, timeline = self._findings, self._timeline
        earlier, start = timeline.points(0, Pass.EARLIER), timeline.points(0, Pass.START)
        if earlier or timeline.references[0].strides:
            self._tolerance.look_back(timeline.points(0, Pass.FORWARD), start)
        self._search_pass(earlier)
        failures, agreed = findings.failures, len(findings.agreed)
        findings.failures = []
        if failures:
            # One wrong parameter makes all gradients wrong, so it is the better thing to report.
            self._tolerance.allow_any_steps(earlier)
        self._search_pass(start)
        if not failures or findings.failures:
            return
        # An error in one layer spreads to all others over the steps, but it is smaller there.
        plain = [pair for pair in failures if not could_be_rounding(pair[1])]
        point, first = (plain or failures)[0]
        # Equal parameters were copied from one to the other, unless Adam has hidden a factor.
        scaled = isinstance(first, Differs) and first.difference.factor is not None
        if scaled or any(self._tolerance.errors.values()):
            findings.failures = [(point, first)]
            del findings.agreed[agreed:]

    def _settle_loss(self) -> None:
        """Ranks may weigh their losses outside the model. If they did, the gradients agree."""
        if self._doubted is None:
            return
        point, outcome, agreed_before = self._doubted
        self._doubted = None
        findings = self._findings
        if not any(each.kind is Pass.BACKWARD for each, _ in findings.agreed[agreed_before:]):
            findings.failures = [(point, outcome)]
            del findings.agreed[agreed_before:]

    def _search_pass(self, points: Sequence[Point]) -> None:
        if not points:
            return
        while True:
            judged = self._judge_pass(points)
            failures = _failures(judged)
            first = failures[0][1] if failures else None
            rounded_to = first.rounded_to if isinstance(first, Differs) else None
            if rounded_to is None or not self._tolerance.lower(points[0].kind, rounded_to):
                break
        self._findings.failures = failures
        for point, outcome in judged:
            if first is not None and outcome.position >= first.position:
                break
            self._take_in(point, outcome)

    def _take_in(self, point: Point, outcome: Outcome) -> None:
        left_out = self._timeline.left_out
        if isinstance(outcome, Agreed):
            self._findings.agreed.append((point, outcome))
            self._tolerance.learn(point, outcome.measure)
            if outcome.places is not None:
                self._places[point.name] = outcome.places
            if point.kind in (Pass.START, Pass.UPDATE):
                self._previous[point.name] = point
            if outcome.unsure:
                left_out.setdefault(
                    Pass.EARLIER.value,
                    f"{point.subject} is off by as much as rounding across a ReLU explains, and so "
                    "could a bug. To check those steps, take them inside a block too",
                )
            if any(record.has_nan for record in point.expected):
                left_out.setdefault(point.subject, "the reference has NaN in the same places")
        elif isinstance(outcome, Differs):
            self._doubted = self._doubted or (point, outcome, len(self._findings.agreed))
        elif not _is_empty(point):
            subject = point.subject if point.kind is Pass.FORWARD else point.name
            left_out.setdefault(subject, "its shapes fit no layout of the reference's")

    def _judge_pass(self, points: Sequence[Point]) -> list[tuple[Point, Outcome]]:
        allowances = self._tolerance.allowances(
            points, self._timeline.reference_step(points[0].step)
        )
        judged: list[tuple[Point, Outcome]] = []
        failures: list[tuple[Point, Differs | Incomparable]] = []
        for tasks in _rounds(points, allowances):
            if _is_settled(failures, tasks[0].point):
                break
            shared = self._exchange.share(self._judge_round(tasks))
            done = {index: outcome for each in shared for index, outcome in each.items()}
            latest = [(tasks[index].point, done[index]) for index in sorted(done)]
            judged += latest
            failures = _failures([*failures, *latest])
        return sorted(judged, key=lambda pair: pair[1].position)

    def _judge_round(self, tasks: Sequence[_Task]) -> dict[int, Outcome]:
        """The outcomes of this rank's tasks, by their index."""
        me = self._exchange.rank
        outgoing: list[list[torch.Tensor]] = [[] for _ in range(self._exchange.size)]
        incoming: list[list[Form]] = [[] for _ in range(self._exchange.size)]
        for task in tasks:
            for is_reference, rank, records in task.senders():
                kept = self._reference if is_reference else self._model
                for record in records:
                    if record.slot is not None and rank == me:
                        outgoing[task.judge].append(kept[record.slot])
                    if record.slot is not None and task.judge == me:
                        incoming[rank].append((record.shape, record.dtype))
        arrived = [iter(tensors) for tensors in self._exchange.swap(outgoing, incoming)]

        done: dict[int, Outcome] = {}
        failures: list[tuple[Point, Differs | Incomparable]] = []
        for index, task in enumerate(tasks):
            if task.judge != me:
                continue
            if _is_settled(failures, task.point):
                break
            sides: dict[bool, dict[int, list[torch.Tensor]]] = {True: {}, False: {}}
            for is_reference, rank, records in task.senders():
                sides[is_reference][rank] = [_values_of(each, arrived[rank]) for each in records]
            for rank in task.replicas():
                sides[False][rank] = sides[False][me]
            done[index] = self._judge(task, sides[True], sides[False])
            failures = _failures([*failures, (task.point, done[index])])
        return done

    def _judge(self, task: _Task, references: Values, held: Values) -> Outcome:
        point, allowance = task.point, task.allowance
        if point.kind is Pass.UPDATE and point.name in self._previous:
            slot = self._previous[point.name].references[task.judge][0].slot
            after = as_real(references[task.judge][0])
            before = after if slot is None else as_real(self._reference[slot])
            if before.shape == after.shape and after.numel():
                rule = self._timeline.reference_step(point.step).rules.get(point.name, Rule())
                allowance = self._tolerance.after_update(allowance, point, rule, after - before)
        known = None if point.kind is Pass.FORWARD else self._places.get(point.name)
        return outcomes.judge(point, references, held, allowance, known=known, order=self._order)


def _values_of(record: Record, arrived: Iterator[torch.Tensor]) -> torch.Tensor:
    """A gradient that is None counts as zeros."""
    return torch.zeros(record.shape, dtype=record.dtype) if record.slot is None else next(arrived)


def _rounds(points: Sequence[Point], allowances: Sequence[Allowance]) -> Iterator[list[_Task]]:
    """Share the points out evenly, a bounded amount at a time."""
    tasks: list[_Task] = []
    loads: dict[int, int] = {}
    for point, allowance in zip(points, allowances, strict=True):
        judge = min(point.references, key=lambda rank: loads.get(rank, 0))
        size = sum(record.numel * record.dtype.itemsize for record in point.held)
        loads[judge] = loads.get(judge, 0) + size
        tasks.append(_Task(point, allowance, judge))
        if loads[judge] > _ROUND_BYTES:
            yield tasks
            tasks, loads = [], {}
    if tasks:
        yield tasks


def _is_empty(point: Point) -> bool:
    return not any(record.numel for record in (*point.expected, *point.held))


def _failures(
    judged: Sequence[tuple[Point, Outcome]],
) -> list[tuple[Point, Differs | Incomparable]]:
    """In order. Inside the model, a value of another shape may be laid out in a way of its own.

    A loss that lies between the ranks' is left to `Search._settle_loss`.
    """
    failures: list[tuple[Point, Differs | Incomparable]] = []
    for point, outcome in judged:
        is_output = point.kind is Pass.FORWARD and not _is_empty(point)
        if isinstance(outcome, Incomparable) and is_output and not point.name:
            failures.append((point, outcome))
        if isinstance(outcome, Differs) and not (is_output and outcome.difference.between):
            failures.append((point, outcome))
    return sorted(failures, key=lambda pair: pair[1].position)


def same_factor(first: Differs | Incomparable, other: Differs | Incomparable) -> bool:
    if not isinstance(first, Differs) or not isinstance(other, Differs):
        return False
    ours, theirs = first.difference.factor, other.difference.factor
    if not ours or not theirs:
        return False
    return math.isclose(ours, theirs, rel_tol=max(first.allowance.rtol, 1e-3))


def could_be_rounding(failure: Differs | Incomparable) -> bool:
    """Whether steps that were not seen may have grown rounding into this difference."""
    if isinstance(failure, Incomparable):
        return False
    size = max(failure.norm, failure.allowance.floor)
    return not failure.difference.has_pattern and failure.difference.error < size * MOST / 2


def _is_settled(failures: Sequence[tuple[Point, Differs | Incomparable]], coming: Point) -> bool:
    """Whether the points from `coming` on can add nothing to the report."""
    if not failures:
        return False
    first = failures[0][1]
    if coming.kind is Pass.EARLIER and all(could_be_rounding(other) for _, other in failures):
        return False
    # Clipping spreads one wrong gradient over all of them, as a factor.
    if coming.kind is Pass.BACKWARD and all(same_factor(first, other) for _, other in failures):
        return False
    return first.position <= coming.positions[0]


def _order_of_use(timeline: Timeline) -> dict[str, int]:
    """For each name of a parameter in the model, when the reference's module of that name ran."""
    ran: dict[str, int] = {}
    for position, record in enumerate(timeline.reference_step(0).records[Pass.FORWARD]):
        ran[record.name] = position
    held = {
        name
        for history in timeline.models
        for record in history.steps[0].records[Pass.FORWARD]
        for name in record.parameters
    }
    return {name: ran.get(names.owner_of(name), -1) for name in held if names.owner_of(name)}
