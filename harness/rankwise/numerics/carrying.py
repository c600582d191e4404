"""What one `compare` block leaves for the next that has the same reference."""

import weakref
from dataclasses import dataclass

from torch import nn

from rankwise.numerics.records import History, Pass, Record

_Marks = dict[str, tuple[float, int]]


@dataclass(frozen=True)
class _Ending:
    """How a block ended."""

    model: weakref.ref[nn.Module]
    marks: _Marks  # of the reference's parameters
    errors: dict[str, float]  # of the model's, if the block measured them to its end
    trained: bool
    backward: bool


_endings: weakref.WeakKeyDictionary[nn.Module, _Ending] = weakref.WeakKeyDictionary()


def take_over(model: nn.Module, reference: nn.Module, history: History) -> None:
    """Add to the reference's `history` what the last block knew."""
    last = _endings.get(reference)
    if last is None:
        return
    moved = last.marks != _marks(history.steps[0].records[Pass.START])
    history.trained |= last.trained or (moved and last.backward)
    if not moved and last.model() is model:
        history.carried = last.errors


def leave(
    model: nn.Module, reference: nn.Module, history: History, errors: dict[str, float]
) -> None:
    _endings[reference] = _Ending(
        weakref.ref(model),
        _marks(history.steps[-1].records[Pass.UPDATE]),
        errors,
        trained=history.trained or any(step.rules or step.moved for step in history.steps),
        backward=history.steps[-1].backward,
    )


def _marks(parameters: list[Record]) -> _Marks:
    return {record.name: (record.norm, record.sample) for record in parameters}
