"""The op by which `torch.amp.GradScaler` looks for overflow, which every rank must see alike."""

import torch

from shardwise.tensor import aliasing, collectives
from shardwise.tensor.moves import move
from shardwise.tensor.placements import PARTIAL, reduced
from shardwise.tensor.rules.call import Call
from shardwise.tensor.rules.rule import Answer, Rewrite, rule
from shardwise.tensor.wrapper import Wrapper

aten = torch.ops.aten
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default


@rule(_UNSCALE)
def unscale(call: Call) -> Answer:
    return Rewrite(_unscale)


def _unscale(grads: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    if isinstance(factor, Wrapper):
        factor = move(aliasing.read(factor), factor._spec, factor._spec.replicated)
    sharded = [grad for grad in grads if isinstance(grad, Wrapper)]
    pieces = [aliasing.read(grad) if isinstance(grad, Wrapper) else grad for grad in grads]
    # A pending sum may overflow where none of its addends does.
    pieces += [
        move(aliasing.read(grad), grad._spec, reduced(grad._spec.placements))
        for grad in sharded
        if PARTIAL in grad._spec.placements
    ]
    overflows = torch.zeros((), dtype=torch.float32, device=found.device)
    _UNSCALE(pieces, overflows, factor)
    for grad in sharded:
        aliasing.note_write(grad)
    for axis in sharded[0]._spec.grid.axes if sharded else ():
        overflows = collectives.sum_all(overflows, axis)
    found.masked_fill_(overflows > 0, 1)
