"""Puts the findings of `compare` into words."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from rankwise.numerics.diagnosis import Difference
from rankwise.numerics.layouts import Layout
from rankwise.numerics.outcomes import Agreed, Differs, Incomparable
from rankwise.numerics.points import Point, Timeline
from rankwise.numerics.records import Pass
from rankwise.numerics.search import Findings, could_be_rounding, same_factor
from rankwise.numerics.sensitivity import epsilon
from rankwise.numerics.tolerance import rounding
from rankwise.numerics.values import dtype_name
from rankwise.verdict.text import MOST_VARIANTS, fold, name_ranks, paragraphs

_LOCATE = "to find the step at which it began, take the earlier steps inside a block too"
_EITHER_WAY = (
    "to check those steps, take them inside a block too; to check only this block, first load the "
    "model's state into the reference"
)


def describe_failure(findings: Findings, timeline: Timeline) -> str:
    point, failure = findings.failures[0]
    if isinstance(failure, Incomparable):
        facts = [_shapes(point)]
    else:
        held = _absence(point) or _holding(failure.difference, len(timeline.models), point.kind)
        facts = [held, _error(failure)]
    facts.append(_last_agreed(findings))
    causes = [
        *_likely_causes(findings),
        *_earlier_steps(findings, timeline),
        *unequal_steps(timeline),
    ]
    return paragraphs(
        f"the model first differs from the reference at {point}", _indent(facts), _indent(causes)
    )


def describe_unequal_steps(findings: Findings, timeline: Timeline) -> str:
    return paragraphs(
        "the model and the reference took different numbers of steps",
        _indent([*unequal_steps(timeline), _last_agreed(findings)]),
    )


def unequal_steps(timeline: Timeline) -> list[str]:
    """Nothing if they all took as many. A step begins with the first forward after an update."""
    sides = zip(timeline.models, timeline.references, strict=True)
    counts = fold(enumerate((len(ours.steps), len(theirs.steps)) for ours, theirs in sides))
    if len({count for pair in counts for count in pair}) == 1:
        return []
    return [
        f"on {name_ranks(ranks)} the model began {_count(ours, 'step')}, and the reference {theirs}"
        for (ours, theirs), ranks in list(counts.items())[:MOST_VARIANTS]
    ]


def describe_left_out(left_out: Mapping[str, str]) -> str:
    reasons: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        reasons.setdefault(reason, []).append(name)
    lines = []
    for reason, subjects in reasons.items():
        rest = len(subjects) - MOST_VARIANTS
        listed = ", ".join(subjects[:MOST_VARIANTS]) + (f" and {rest} more" if rest > 0 else "")
        lines.append(f"{listed}: {reason}")
    return f"rankwise.compare left out\n{_indent(lines)}"


def leaves_addends(point: Point, agreed: Agreed) -> bool:
    """Whether plain tensors still wait for an all-reduce. A loss usually does, and needs none."""
    return bool(agreed.layout.addends) and point.expected[0].numel > 1


def _indent(lines: Sequence[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _last_agreed(findings: Findings) -> str:
    return f"last agreed: {findings.agreed[-1][0]}" if findings.agreed else "nothing agreed before"


def _shapes(point: Point) -> str:
    held = fold(
        (rank, str(list((records[0].declared or records[0]).shape)))
        for rank, records in point.pieces.items()
    )
    shapes = [f"{shape} on {name_ranks(ranks)}" for shape, ranks in held.items()]
    expected = list(point.expected[0].shape)
    return f"its shape is {', '.join(shapes[:MOST_VARIANTS])}, and the reference's is {expected}"


def _absence(point: Point) -> str:
    if point.expected[0].slot is None:
        return (
            "the reference has no such gradient, but the model has: is it frozen or unused there?"
        )
    ranks = [
        rank
        for rank, records in point.pieces.items()
        if any(record.slot is None and record.numel for record in records)
    ]
    return f"it is None on {name_ranks(ranks)}" if ranks else ""


def _layout(layout: Layout, kind: Pass) -> str:
    alone = len(layout.ranks) == 1
    if not layout.cut:
        what = "all of it"
    elif layout.cut == (0,):
        what = "its rows"
    elif layout.cut == (layout.dims - 1,):
        what = "its columns"
    else:
        dims = " and ".join(map(str, layout.cut))
        what = f"its blocks along dimension{'s' * (len(layout.cut) > 1)} {dims}"
    verb = "holds" if alone else "hold" if layout.cut or layout.pending_sum else "each hold"
    text = f"{name_ranks(layout.ranks)} {verb} {what}"
    if layout.pending_sum:
        text += " as a pending sum"
    if layout.interleaved:
        text += ", interleaved"
    if layout.calls == 1:
        return text
    if kind is Pass.FORWARD:
        return f"{text}, over {layout.calls} calls"
    return f"{text}, in {layout.calls} tensors that the reference ties"


def _holding(found: Difference, world_size: int, kind: Pass) -> str:
    """The layout, and how the values differ."""
    layout = found.layout
    held = _layout(layout, kind)
    if found.missing:
        return f"{held}, and they agree, but no rank has the other {found.missing:.0%} of it"
    if found.apart:
        return f"{held}, near the reference, but the replica on {name_ranks(found.wrong)} differs"
    if found.not_finite:
        return f"{held}, with {found.not_finite} on {name_ranks(found.wrong)}"
    if found.reference_not_finite:
        return f"{held}, but the reference has NaN or inf where they do not"
    if found.factor == 0:
        return f"{held}, and it is all zeros"
    if found.factor is not None:
        subject = "together they are" if layout.cut and len(layout.ranks) > 1 else "it is"
        meaning = _meaning(found.factor, world_size, layout)
        return f"{held}, and {subject} {_factor(found.factor)} times the reference{meaning}"
    if found.total:
        total = f"{held}, with different values, whose {found.total} would be"
        if found.total_offset:
            return f"{total} the reference but for a term, such as a bias, that each rank adds"
        if found.total_factor != 1:
            return f"{total} {_factor(found.total_factor)} times the reference"
        between_ranks = len(layout.ranks) > 1 and layout.calls == 1
        return f"{total} the reference" + ": an all-reduce is missing" * between_ranks
    if found.factors:
        groups = fold((rank, _factor(factor)) for rank, factor in found.factors)
        each = [f"{factor} on {name_ranks(ranks)}" for factor, ranks in groups.items()]
        return (
            f"{held}, and each is the reference times a factor: {', '.join(each[:MOST_VARIANTS])}"
        )
    text = f"{held}, and it differs"
    if found.wrong and found.wrong != layout.ranks:
        text += f" only on {name_ranks(found.wrong)}"
    elif len(layout.ranks) > 1 and found.alike:
        text = f"{held}, and they agree with one another, but not with the reference"
    elif len(layout.ranks) > 1:
        text += " from the reference on each"
    return f"{text}: it has the reference's values in another order" if found.reordered else text


def _factor(factor: float) -> str:
    """With enough digits to tell it from 1."""
    if not 0.1 <= abs(factor) < 1000:
        return f"{factor:.3g}"
    digits = max(2, 1 - math.floor(math.log10(abs(factor - 1) or 1)))
    return f"{factor:.{digits}f}"


def _meaning(factor: float, world_size: int, layout: Layout) -> str:
    for count, meaning in (
        (world_size, "the number of ranks"),
        (len(layout.ranks), "the number of ranks that hold it"),
    ):
        if count > 1 and math.isclose(factor, count, rel_tol=0.02):
            return f" ({meaning})"
        if count > 1 and math.isclose(factor, 1 / count, rel_tol=0.02):
            return f" (one over {meaning})"
    return ""


def _number(value: float) -> str:
    return f"{value:.1f}" if 0.95 <= value < 100 else f"{value:.2g}"


def _error(failure: Differs) -> str:
    allowance, error = failure.allowance, failure.difference.error
    if allowance.dtype is None:
        basis = "by rtol"
    else:
        reason = allowance.widened
        basis = f"for {dtype_name(allowance.dtype)}" + (f" and {reason}" if reason else "")
    if not failure.norm:
        return f"error {_number(error)} where the reference is 0, allowed {failure.allowed:.2g}"
    relative, allowed = error / failure.norm, failure.allowed / failure.norm
    return f"relative error {_number(relative)}, allowed {_number(allowed)} {basis}"


def _likely_causes(findings: Findings) -> Iterator[str]:
    point, failure = findings.failures[0]
    if isinstance(failure, Incomparable):
        return
    found = failure.difference
    explained = found.factor is not None or found.total or found.missing or found.not_finite

    if len(point.variants()) > 1:
        yield (
            "the reference itself differs between ranks: give it the same seed and the whole batch "
            "on each"
        )
    if any(record.random for record in (*point.expected, *point.held)) and not explained:
        yield (
            "random numbers were drawn here, as by dropout, which is the likely cause: set its "
            "probability to 0, or call eval() on both"
        )
    yield from _unreduced(findings)
    if point.kind is Pass.BACKWARD:
        yield from _spread_factor(findings)
    if point.kind is Pass.UPDATE and _gradient_agreed(findings, point):
        yield "its gradient agreed, so look at the optimiser, and at what runs after its step"
    if point.kind is Pass.BACKWARD and not (found.total or found.missing or found.not_finite):
        yield from _uneven_inputs(findings, point)
    if point.kind is Pass.FORWARD and found.between:
        yield "if this is a mean over tokens, and ranks have unequal counts, divide by the total"
    dtype = failure.allowance.dtype
    small = found.error < failure.norm * rounding(torch.bfloat16, 0) / 4
    if (
        small
        and not explained
        and point.kind in (Pass.FORWARD, Pass.BACKWARD)
        and dtype
        and 0 < epsilon(dtype) < 1e-4
    ):
        yield "the error is small: if another kernel or a hidden cast explains it, pass rtol"


def _earlier_steps(findings: Findings, timeline: Timeline) -> Iterator[str]:
    """What is known of the steps before the block, if the difference may come from them."""
    point, failure = findings.failures[0]
    reference = timeline.references[0]
    if isinstance(failure, Incomparable) or point.kind not in (Pass.EARLIER, Pass.START):
        return
    seen = {each.name for each, _ in findings.agreed if each.kind is Pass.EARLIER}
    is_bias = len(point.expected[0].shape) < 2  # which may start at 0, and be all rounding
    paired = {each.name for each in timeline.points(0, Pass.EARLIER)}
    stepped = {record.name for record in reference.steps[0].records[Pass.EARLIER]}

    if point.kind is Pass.EARLIER:
        yield "this is the size of its gradients in those steps, as the optimisers' state has it"
        if could_be_rounding(failure):
            yield (
                "a bug and rounding cannot be told apart here: rounding grows this large over many "
                "steps, through ops such as ReLU, or if the steps were less precise than the block"
            )
            yield _EITHER_WAY
        else:
            yield _LOCATE
    elif point.name in reference.carried:
        yield "it agreed when the last block ended, and the reference has not changed since"
    elif point.name in seen:
        yield (
            "its gradients agreed in the steps before the block, and their rounding does not "
            "explain this: look at how it was loaded, and at the optimiser's settings"
        )
        yield _LOCATE
    elif point.name in paired:
        yield "the optimisers' state shows that gradients differed in the steps before the block"
        yield _LOCATE
    elif paired and point.name in stepped:
        yield "only the reference's optimiser has stepped it: is it frozen, or not in the model's?"
    elif could_be_rounding(failure) or (is_bias and not failure.difference.has_pattern):
        yield (
            "if the two were trained before this block, a bug and rounding cannot be told apart "
            "here: that takes the state of Adam, RMSprop or Adagrad, so keep both optimisers alive"
        )
        yield _EITHER_WAY


def _unreduced(findings: Findings) -> Iterator[str]:
    """A missing all-reduce leaves addends, which only the next module gets wrong."""
    run = []
    for point, agreed in reversed(findings.agreed):
        if leaves_addends(point, agreed):
            run.append((point, agreed))
        elif not (run and run[-1][0].name == point.name):
            break
    if run:
        source, agreed = run[-1]
        yield (
            f"{source.subject} left addends of a {agreed.layout.addends} on "
            f"{name_ranks(agreed.layout.ranks)}, and {findings.failures[0][0].subject} is the "
            "first to get them wrong: an all-reduce is probably missing between the two"
        )


def _spread_factor(findings: Findings) -> Iterator[str]:
    point, first = findings.failures[0]
    alike = 0
    while alike < len(findings.failures) and same_factor(first, findings.failures[alike][1]):
        alike += 1
    earlier = findings.agreed[-1][0] if findings.agreed else None
    if alike < 2 or (earlier and (earlier.step, earlier.kind) == (point.step, point.kind)):
        return
    if alike == len(findings.failures):
        yield f"{alike} gradients have this factor, as from a wrong scale of the loss or clipping"
    else:
        yield (
            f"the first {alike} gradients have this factor, which clipping would give them if "
            f"another were wrong: {findings.failures[alike][0].subject} differs in another way"
        )


def _gradient_agreed(findings: Findings, point: Point) -> bool:
    wanted = point.step, Pass.BACKWARD, point.name
    return any((each.step, each.kind, each.name) == wanted for each, _ in findings.agreed)


def _uneven_inputs(findings: Findings, point: Point) -> Iterator[str]:
    outputs = (p for p, _ in findings.agreed if (p.step, p.kind) == (point.step, Pass.FORWARD))
    first = next(outputs, None)
    loads = sorted({record.load for record in first.held}) if first else []
    if len(loads) > 1:
        yield (
            f"the inputs were uneven, from {loads[0]} to {loads[-1]} elements: a mean of each "
            "one's mean is not the mean over all, so divide by the total count"
        )
