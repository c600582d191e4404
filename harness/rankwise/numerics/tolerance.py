"""How far rounding can take a right program from its reference. See docs/wrong-numbers.md.

Every rank keeps the same `Tolerance`, and tells it of each point that agreed.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from rankwise.numerics import names
from rankwise.numerics.distance import finite, magnitude
from rankwise.numerics.points import Point
from rankwise.numerics.records import History, Pass, Rule, Step, Training
from rankwise.numerics.sensitivity import epsilon, least_precise

# Past this relative error, a value that is half of what it should be would pass.
MOST = 0.4

# The most that rounding may have grown in the gradients before a block. It can grow past this, but
# nothing shows then that it began as rounding.
_MOST_UNSEEN = 0.01
# The most that parameters' errors may add by lying along their inputs. That is a worst case, and
# after steps in half precision the full amount would let any bug pass.
_MOST_ALIGNED = 0.05
_EARLIER_STEPS = "earlier steps' rounding"
FEW = 16  # elements, which may all be small by chance, beside what they were computed from


@dataclass(frozen=True)
class Allowance:
    """The error that one point may have."""

    rtol: float
    dtype: torch.dtype | None  # None if the user chose `rtol`
    floor: float = 0.0  # a smaller norm counts as this, as it is what cancellation left
    slack: float = 0.0  # an error that is allowed whatever the norm
    widened: str = ""  # why `rtol` is more than the dtype's
    unsure: float = 0.0  # the last of the allowed error, which bugs reach as well as rounding

    def of(self, reference: torch.Tensor) -> float:
        relative = self.rtol * max(magnitude(reference), self.floor)
        return max(relative, self.slack) if self.dtype is None else relative + self.slack


@dataclass(frozen=True)
class Measure:
    """What a point that agreed says about the points after it."""

    error: float
    norm: float
    flips: int = 0  # elements of an output whose sign is not the reference's
    doubt: float = 0.0  # see `doubt` and `doubt_after`


@dataclass
class _Past:
    """The errors of one parameter so far."""

    error: float = 0.0
    norm: float = 0.0
    cast: float = 0.0  # its error before any step, which is random
    aligned: float = 0.0  # the random error that could move outputs as far as this one can
    inherited: float = 0.0  # from before the block, and so also in the optimiser's state
    gradient_errors: float = 0.0
    largest_gradient: float = 0.0
    doubt: float = 0.0
    measured: set[int] = field(default_factory=set)  # the steps whose gradient was compared


def rounding(dtype: torch.dtype, depth: int) -> float:
    """The relative error of an output that `depth` others came before.

    Half-precision ops accumulate in float32 and round once, so they lose fewer last places.
    """
    gap = epsilon(dtype)
    places = 4 if gap > 1e-3 else 8 if gap > 1e-4 else 100
    return min(places * gap * math.sqrt(1 + depth / 50), MOST / 2)


def storing(dtype: torch.dtype) -> float:
    """The relative error of a parameter that is right but for being stored as `dtype`."""
    return epsilon(dtype) * (1 if epsilon(dtype) > 1e-4 else 8)


def doubt(gradient: torch.Tensor, measure: Measure) -> float:
    """The norm of each element's relative error, up to 1, were the error spread evenly.

    An optimiser such as Adam takes a full step along an element however small it is, so it turns
    this, and not the error itself, into an error of the parameter.
    """
    # Where errors are tiny, a few unlucky elements decide, and a wide margin hides no bug.
    margin = 30 if measure.error < 1e-4 * measure.norm else 2
    typical = margin * measure.error / math.sqrt(gradient.numel())
    return (
        magnitude(gradient.abs().clamp_(min=typical).reciprocal_().mul_(typical))
        if typical
        else 0.0
    )


def doubt_after(
    training: Training, sizes: torch.Tensor, measure: Measure, dtype: torch.dtype
) -> float:
    """How far rounding can have taken a parameter in steps that were not seen, over their rate.

    `sizes` are the roots of its mean squared gradients, and `measure` has their error.
    """
    typical = max(measure.error, epsilon(dtype) * measure.norm / 2) / math.sqrt(sizes.numel())
    # Each element's relative error. One that never had a gradient has none.
    shares = finite((typical / (sizes + training.eps)).clamp_(max=1).mul_(sizes.sign()))
    # Over many steps, errors partly cancel.
    steady = 4 * min(training.steps, 5 * math.sqrt(training.steps)) * magnitude(shares)
    # An element's first step is a full one, so the sign of a gradient near 0 decides it. This many
    # are expected to go the wrong way. If that is far less than one, so is the worst one's error.
    flips = float(shares.sum())
    return steady + 2 * min(1000 * flips, 2 + 2 * math.sqrt(flips))


class Tolerance:
    """Follows the dtypes that values have passed through, and the errors that were met so far."""

    def __init__(self, rtol: float | None, reference: History) -> None:
        self._rtol, self._history = rtol, reference
        self._earlier_precision, self._earlier_rounding = torch.float32, 0.0
        self._explained: dict[str, float] = {}  # each parameter's error, by steps before the block
        self._unsure: dict[str, float] = {}  # the part of that which takes a ReLU to explain
        self._past: dict[str, _Past] = defaultdict(_Past)
        self._hidden: dict[Pass, torch.dtype] = {}
        self._precision = torch.float64
        self._outputs: list[tuple[int, Measure]] = []  # of this step, each with its size

    @property
    def drift(self) -> float:
        """What the parameters' own errors add to the relative error of everything else.

        An error that came from a gradient is made of the module's inputs. It then moves an output
        up to the root of the fan-in times as far as a random error of that size does.
        """
        if self._rtol is not None:
            return 0.0
        modules: dict[str, list[_Past]] = defaultdict(list)
        for name, past in self._past.items():
            modules[names.owner_of(name)].append(past)
        random, aligned = [], []
        for pasts in modules.values():
            norm = math.hypot(*(past.norm for past in pasts)) or 1
            random += [past.error / norm for past in pasts]
            aligned += [past.aligned / norm for past in pasts]
        return max(4 * math.hypot(*random), min(4 * math.hypot(*aligned), _MOST_ALIGNED))

    @property
    def errors(self) -> dict[str, float]:
        """The latest of each parameter."""
        return {name: past.error for name, past in self._past.items()}

    def look_back(self, outputs: Sequence[Point], parameters: Sequence[Point]) -> None:
        """Take the steps before the block to have been as precise as these outputs are."""
        seen = [record.precision for point in outputs for record in (*point.expected, *point.held)]
        self._earlier_precision = least_precise([torch.float32, *seen])
        self._earlier_rounding = 2 * rounding(self._earlier_precision, len(outputs))
        stepped = [point for point in parameters if point.name in self._history.strides]
        strides = [self._history.strides[point.name] for point in stepped]
        floors = _floors_by_module(stepped, strides) if stepped else []
        jump = self._earlier_jump()
        for point, stride in zip(stepped, map(max, strides, floors), strict=True):
            self._explained[point.name] = (2 * self._earlier_rounding + jump) * stride
            self._unsure[point.name] = jump * stride

    def allow_any_steps(self, earlier: Sequence[Point]) -> None:
        """Let parameters be as far off as steps in opposite directions would take them."""
        for point in earlier:
            record = point.expected[0]
            if record.training is not None:
                path = record.training.rate * record.training.steps
                self._explained[point.name] = 4 * path * math.sqrt(record.numel)

    def lower(self, kind: Pass, dtype: torch.dtype) -> bool:
        """Take note of a dtype that no hook saw. Say whether that changes anything."""
        known = self._hidden.get(kind, torch.float64)
        self._hidden[kind] = least_precise([known, dtype])
        return self._rtol is None and self._hidden[kind] != known

    def allowances(self, points: Sequence[Point], step: Step) -> list[Allowance]:
        """For the points of one pass. `step` is the reference's."""
        if points[0].kind is Pass.FORWARD:
            found = self._for_outputs(points)
        elif points[0].kind is Pass.BACKWARD:
            found = self._for_gradients(points, step.kinks)
        elif points[0].kind is Pass.START:
            found = self._for_start(points)
        elif points[0].kind is Pass.EARLIER:
            found = self._for_earlier_gradients(points)
        else:
            found = [Allowance(storing(_stored_as(point)), _stored_as(point)) for point in points]
        if self._rtol is None:
            return found
        chosen = []
        for point, each in zip(points, found, strict=True):
            slack = each.slack if point.name in self._explained else 0.0
            # Integers stay exact: a tolerance for rounding says nothing of them.
            own = Allowance(self._rtol, None, each.floor, slack, unsure=min(each.unsure, slack))
            chosen.append(own if each.rtol else each)
        return chosen

    def after_update(
        self, allowance: Allowance, point: Point, rule: Rule, change: torch.Tensor
    ) -> Allowance:
        """Add what the gradients' errors explain, given the reference's own `change`."""
        past = self._past[point.name]
        change = finite(change)
        moved = magnitude(change)
        slack = past.error + 2 * past.inherited + moved * rounding(_stored_as(point), 0)
        gradient_errors, doubts = past.gradient_errors, past.doubt
        if point.step not in past.measured:
            share = 2 * rounding(self._precision, len(self._outputs)) + self.drift
            slack += share * moved
            doubts = math.hypot(doubts, math.sqrt(share * change.numel()))
        if rule.linear:
            slack += 2 * rule.rate * gradient_errors
        else:
            least, most = change.aminmax()
            slack += 2 * max(rule.rate, -float(least), float(most)) * doubts
        return replace(allowance, slack=slack, widened="the gradients' rounding" if slack else "")

    def learn(self, point: Point, measure: Measure) -> None:
        if point.kind is Pass.FORWARD:
            self._outputs.append((sum(record.numel for record in point.expected), measure))
            return
        past, training = self._past[point.name], point.expected[0].training
        if training is not None:
            self._explained[point.name] = training.rate * measure.doubt
        elif point.kind is Pass.BACKWARD:
            # Momentum carries each step's error into the later ones.
            past.gradient_errors += measure.error
            past.largest_gradient = max(past.largest_gradient, measure.norm)
            past.doubt = math.hypot(past.doubt, measure.doubt)
            past.measured.add(point.step)
        else:
            past.error, past.norm = measure.error, measure.norm
            if point.kind is Pass.START and self._history.trained:
                past.inherited = measure.error
            elif point.kind is Pass.START:
                past.cast = measure.error
            fan_in = math.prod(point.expected[0].shape[1:])
            past.aligned = math.sqrt(fan_in * max(measure.error**2 - past.cast**2, 0.0))

    def _for_outputs(self, points: Sequence[Point]) -> list[Allowance]:
        self._outputs = []
        self._precision = self._hidden.get(Pass.FORWARD, torch.float64)
        drift, before = self.drift, 0.0
        found = []
        for depth, point in enumerate(points):
            seen = [record.precision for record in (*point.expected, *point.held)]
            self._precision = least_precise([self._precision, *seen])
            first = point.expected[0]
            if not epsilon(first.dtype):
                found.append(Allowance(0.0, first.dtype))
                continue
            floor = before if first.numel < FEW else 0.0
            found.append(
                _allowance(self._precision, rounding(self._precision, depth), floor, drift)
            )
            if first.numel >= FEW or not before:
                before = _typical(point, first.norm)
        return found

    def _for_gradients(self, points: Sequence[Point], kinks: int) -> list[Allowance]:
        seen = [record.dtype for point in points for record in (*point.expected, *point.held)]
        # The loss is computed where no hook sees it, and often from `logits.float()`.
        hidden = self._hidden.get(Pass.BACKWARD, torch.float32)
        precision = self._precision = least_precise([self._precision, hidden, *seen])
        rtol = 2 * rounding(precision, len(self._outputs))
        drift, jumps = self.drift, self._jumps(kinks)
        # Near a minimum a gradient shrinks, and the terms that cancel in it do not.
        floors = [
            max(floor, self._past[point.name].largest_gradient / 2)
            for point, floor in zip(points, _floors(points), strict=True)
        ]
        return [_allowance(precision, rtol, floor, drift, jumps) for floor in floors]

    def _for_earlier_gradients(self, points: Sequence[Point]) -> list[Allowance]:
        """The parameters' errors widen nothing here, or a bug would excuse itself by its effect."""
        trainings = [point.expected[0].training for point in points]
        steps = max(training.steps for training in trainings if training is not None)
        rtol = self._earlier_rounding
        drift, jumps = min(rtol * (math.sqrt(steps) - 1), _MOST_UNSEEN), self._earlier_jump()
        if jumps:
            drift, jumps = 0.0, max(jumps, _MOST_UNSEEN)
        found = []
        for norm, floor in zip(_norms(points), _floors(points), strict=True):
            allowance = _allowance(self._earlier_precision, rtol, floor, drift, jumps)
            unsure = max(allowance.rtol - rtol - _MOST_UNSEEN, 0.0) * max(norm, floor)
            found.append(replace(allowance, unsure=unsure))
        return found

    def _earlier_jump(self) -> float:
        """What `_jumps` gives one op whose input was rounded once.

        More ops can do more, but with nothing measured, allowing for all would let bugs pass.
        """
        kinked = self._history.kinked or any(step.kinks for step in self._history.steps)
        return math.sqrt(epsilon(self._earlier_precision) / 2) if kinked else 0.0

    def _jumps(self, kinks: int) -> float:
        """An activation that rounding took across a ReLU's zero changes its whole gradient."""
        if not kinks or not self._outputs:
            return 0.0
        usual = statistics.median(size for size, _ in self._outputs)
        shares = [0.0]
        for size, measure in self._outputs:
            if 2 * size >= usual and measure.norm:
                shares.append(math.sqrt(measure.error / measure.norm))
                if measure.flips:
                    shares.append((math.sqrt(measure.flips) + 2) / math.sqrt(size))
        return math.sqrt(kinks) * max(shares)

    def _for_start(self, points: Sequence[Point]) -> list[Allowance]:
        of_module = _typical_of_modules(points, _norms(points))
        found = []
        for point in points:
            dtype = _stored_as(point)
            floor = of_module[names.owner_of(point.name)] * math.sqrt(point.expected[0].numel)
            slack = self._history.carried.get(point.name, self._explained.get(point.name))
            if self._history.trained and slack is not None:
                unsure = self._unsure.get(point.name, 0.0)
                found.append(Allowance(storing(dtype), dtype, floor, slack, _EARLIER_STEPS, unsure))
            else:
                # Plain SGD leaves no state, and a bias that it took from 0 is a sum of gradients.
                slack = min(storing(dtype), storing(torch.float32)) * floor
                found.append(Allowance(storing(dtype), dtype, slack=slack))
        return found


def _floors(gradients: Sequence[Point]) -> list[float]:
    norms = _norms(gradients)
    largest = max(map(_typical, gradients, norms))
    return [
        max(floor, largest if point.expected[0].numel < FEW else 0.0)
        for point, floor in zip(gradients, _floors_by_module(gradients, norms), strict=True)
    ]


def _floors_by_module(points: Sequence[Point], norms: Sequence[float]) -> list[float]:
    """Some gradients are zero but for rounding, as that of a bias before a softmax is."""
    middle = statistics.median(map(_typical, points, norms))
    of_module = _typical_of_modules(points, norms)
    return [
        max(of_module[names.owner_of(point.name)] / 4, middle / 100)
        * math.sqrt(point.expected[0].numel)
        for point in points
    ]


def _norms(points: Sequence[Point]) -> list[float]:
    return [point.expected[0].norm for point in points]


def _typical(point: Point, norm: float) -> float:
    """The root of the mean square of the elements, were this their norm."""
    return norm / math.sqrt(point.expected[0].numel or 1)


def _typical_of_modules(points: Sequence[Point], norms: Sequence[float]) -> dict[str, float]:
    """The largest among each module's own parameters."""
    sizes: dict[str, float] = defaultdict(float)
    for point, norm in zip(points, norms, strict=True):
        owner = names.owner_of(point.name)
        sizes[owner] = max(sizes[owner], _typical(point, norm))
    return sizes


def _stored_as(point: Point) -> torch.dtype:
    return least_precise(record.dtype for record in (*point.expected, *point.held))


def _allowance(
    dtype: torch.dtype, rtol: float, floor: float, drift: float, jumps: float = 0.0
) -> Allowance:
    widened = ""
    if max(drift, jumps) > rtol:
        widened = _EARLIER_STEPS if drift > jumps else "ops such as ReLU"
    return Allowance(min(rtol + drift + jumps, MOST), dtype, floor, widened=widened)
