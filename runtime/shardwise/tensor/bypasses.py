"""Guard the ops that torch runs before `__torch_dispatch__` and that use a tensor's own memory.

A wrapper has none. Importing this module puts the guards in place.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.tensor import aliasing
from shardwise.tensor.moves import move
from shardwise.tensor.torch_private import SHALLOW_COPY_CHECK, intercept, not_compiled
from shardwise.tensor.wrapper import Wrapper

aten = torch.ops.aten

# Each reads its second argument, a vector of indices or of batch sizes, through a raw pointer.
_READ_INDICES = (
    aten.tensor_split.tensor_indices_or_sections,
    aten._pad_packed_sequence.default,
    aten.gru.data,
    aten.lstm.data,
    aten.rnn_relu.data,
    aten.rnn_tanh.data,
)


@not_compiled
def _gather_indices(
    proceed: Callable[..., Any], data: torch.Tensor, indices: torch.Tensor, *rest: Any
) -> Any:
    if isinstance(indices, Wrapper):
        spec = indices._spec
        indices = move(aliasing.read(indices), spec, spec.replicated).contiguous()
    return proceed(data, indices, *rest)


@not_compiled
def _refuse_as_data(proceed: Callable[..., Any], tensor: torch.Tensor, data: torch.Tensor) -> Any:
    """`plain.data = sharded` would leave `plain` with a shape and a null pointer.

    Torch raises if the answer is no. We must not: `Module.to` asks too, and then takes another way.
    """
    if isinstance(data, Wrapper) and not isinstance(tensor, Wrapper):
        return False
    return proceed(tensor, data)


_GUARDS = (
    intercept([SHALLOW_COPY_CHECK], _refuse_as_data),
    intercept(_READ_INDICES, _gather_indices),
)
