"""Pairs what the ranks recorded of the model with what they recorded of the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rankwise.numerics.records import History, Pass, Record, Step


@dataclass
class Point:
    """One value of the reference, and all that the ranks hold of it.

    An output has a record for each time that the whole model ran in the step.
    """

    step: int
    kind: Pass
    name: str
    path: str = ""
    call: int = 0
    references: dict[int, list[Record]] = field(default_factory=dict)  # by rank
    pieces: dict[int, list[Record]] = field(default_factory=dict)
    positions: list[int] = field(default_factory=list)  # of `expected`, in the order of the pass

    @property
    def expected(self) -> list[Record]:
        return next(iter(self.references.values()))

    @property
    def held(self) -> list[Record]:
        return [record for records in self.pieces.values() for record in records]

    @property
    def subject(self) -> str:
        if self.kind in (Pass.EARLIER, Pass.BACKWARD):
            return f"{self.name}.grad"
        if self.kind is not Pass.FORWARD:
            return self.name
        again = f" (call {self.call + 1})" if self.call else ""
        if not self.name:
            return f"the model's output{self.path}{again}"
        return f"{self.name} output{self.path}{again}" if self.path else f"{self.name}{again}"

    def __str__(self) -> str:
        step = "" if self.kind in (Pass.EARLIER, Pass.START) else f"step {self.step + 1}, "
        return f"{step}{self.kind.value}, {self.subject}"

    def variants(self) -> list[list[int]]:
        """The ranks, grouped by the reference that they have. There should be one group."""
        groups: dict[object, list[int]] = {}
        for rank, records in self.references.items():
            mark = tuple((record.shape, record.norm, record.sample) for record in records)
            groups.setdefault(mark, []).append(rank)
        return list(groups.values())


class Timeline:
    """The histories of every rank, as points in the reference's order of execution."""

    def __init__(self, models: Sequence[History], references: Sequence[History]) -> None:
        self.models, self.references = models, references
        self.left_out: dict[str, str] = {}
        for history in (*models, *references):
            self.left_out.update(history.left_out)
        self._latest: dict[str, object] = {}  # the slots of each parameter's last point

    @property
    def steps(self) -> int:
        """The number that both the model and the reference took, on some rank."""
        return min(max(len(h.steps) for h in side) for side in (self.models, self.references))

    def reference_step(self, step: int) -> Step:
        return next(_steps(self.references, step))[1]

    def points(self, step: int, kind: Pass) -> list[Point]:
        if kind is Pass.BACKWARD and not self._has_gradients(step):
            return []
        pooled = self._called_unequally(step) if kind is Pass.FORWARD else set()
        points: dict[tuple[str, str, int], Point] = {}

        def point_of(record: Record) -> Point:
            key = record.name, record.path, 0 if record.name in pooled else record.call
            if key not in points:
                points[key] = Point(step, kind, *key)
            return points[key]

        for rank, recorded in _steps(self.references, step):
            for position, record in enumerate(recorded.records[kind]):
                point = point_of(record)
                point.references.setdefault(rank, []).append(record)
                if len(point.references) == 1:
                    point.positions.append(position)
        for rank, recorded in _steps(self.models, step):
            for record in recorded.records[kind]:
                point_of(record).pieces.setdefault(rank, []).append(record)
        paired = [point for point in points.values() if self._is_paired(point)]
        changed = [point for point in paired if self._has_changed(point)]
        if kind is Pass.BACKWARD:
            changed = self._without_unapplied(step, changed)
        return sorted(changed, key=lambda point: point.positions[0])

    def _without_unapplied(self, step: int, gradients: list[Point]) -> list[Point]:
        """Where optimisers take turns, as in a GAN, the others' gradients need no reduction."""
        if not self.reference_step(step).rules:
            return gradients
        sides = _steps([*self.models, *self.references], step)
        now = {name for _, recorded in sides for name in recorded.rules}
        ever = {name for recorded in self.references[0].steps for name in recorded.rules}
        unapplied = ever - now
        for point in gradients:
            if point.name in unapplied:
                self.left_out[point.subject] = "in some steps, no optimiser applied it"
        return [point for point in gradients if point.name not in unapplied]

    def _has_gradients(self, step: int) -> bool:
        models = [recorded for _, recorded in _steps(self.models, step)]
        reference = self.reference_step(step)
        ours, theirs = any(map(_holds_gradients, models)), _holds_gradients(reference)
        if any(recorded.indirect for recorded in (reference, *models)):
            # Master weights may get gradients that are reduced or unscaled on the way. An optimiser
            # that leads to no update has nothing to do with the model.
            updated = any(recorded.moved or recorded.rules for recorded in (reference, *models))
            if updated or ours != theirs:
                self.left_out["gradients"] = "the optimiser steps other tensors than the parameters"
                return False
        if reference.backward and not (ours or theirs):
            self.left_out["gradients"] = "they were cleared before a step or the end of the block"
        # Without a backward, what the gradients hold is left over from an earlier step.
        if reference.backward or (reference.stepped and theirs):
            return ours or theirs
        if ours and step == 0:
            self.left_out["gradients"] = "the reference had no backward"
        return False

    def _called_unequally(self, step: int) -> set[str]:
        """The modules whose calls cannot be paired one by one, as when a forward cuts its batch."""
        counts: dict[str, set[int]] = {}
        for side in (self.models, self.references):
            for _, recorded in _steps(side, step):
                calls: dict[str, int] = {}
                for record in recorded.records[Pass.FORWARD]:
                    calls[record.name] = max(calls.get(record.name, 0), record.call)
                for name, count in calls.items():
                    counts.setdefault(name, set()).add(count)
        return {name for name, seen in counts.items() if len(seen) > 1}

    def _is_paired(self, point: Point) -> bool:
        if point.references and point.pieces:
            return True
        if point.kind is Pass.FORWARD:
            side = "reference" if point.references else "model"
            self.left_out.setdefault(point.subject, f"only the {side} has this output")
        elif point.references and point.kind is not Pass.EARLIER:
            self.left_out.setdefault(point.name, "no rank has a parameter of this name")
        return False

    def _has_changed(self, point: Point) -> bool:
        if point.kind in (Pass.EARLIER, Pass.FORWARD):
            return True
        sides = (point.references, point.pieces)
        slots = [record.slot for side in sides for each in side.values() for record in each]
        if point.kind is Pass.BACKWARD:
            return any(slot is not None for slot in slots)
        changed = self._latest.get(point.name) != slots
        self._latest[point.name] = slots
        return changed


def _steps(histories: Sequence[History], step: int) -> Iterator[tuple[int, Step]]:
    for rank, history in enumerate(histories):
        if step < len(history.steps):
            yield rank, history.steps[step]


def _holds_gradients(step: Step) -> bool:
    return any(record.slot is not None for record in step.records[Pass.BACKWARD])
