"""Warns of a rank that takes `RANK` for its GPU's index, on a pretend node with GPUs to spare.

That works there, as it would on a real machine. It fails once the job fills its nodes.
"""

import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise.dispatch import calls
from rankwise.dispatch.hooks import Stage
from rankwise.rank import context, frames, torch_internals
from rankwise.rank.messages import Placement


def watch(placement: Placement) -> None:
    """Each rank warns once: where it selects that GPU, or else at its first call on it."""
    suspects = {rank for rank in placement.ranks if placement.node_of(rank).number}

    def note(index: int) -> None:
        rank = context.running
        if rank is None or rank.number != index or index not in suspects:
            return
        suspects.remove(index)
        (file, line, _), _ = frames.find_site(None)
        message = (
            f"rank {index} uses cuda:{index}, and its LOCAL_RANK is "
            f"{placement.node_of(index).local_rank}. If that index is its RANK, this works only "
            "while its node has GPUs to spare. Use LOCAL_RANK."
        )
        warnings.warn_explicit(message, RuntimeWarning, file, line)

    def select(proceed: Callable[[int], None], index: int) -> None:
        proceed(index)
        note(index)

    def look_at_call(proceed: calls.Proceed, call: calls.Call) -> dist.Work | None:
        for tensor in (*call.operation.inputs[:1], *call.operation.outputs[:1]):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                note(tensor.device.index)
        return proceed(call)

    torch_internals.around_selecting_a_gpu(select)
    calls.add_hook(Stage.BEFORE, look_at_call)
