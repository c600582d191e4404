"""Torch's state that ranks would not share if they were processes.

Grad mode, autocast, dispatch modes and the like are absent because torch keeps them per thread.
"""

import torch

from rankwise.fake import internal_state
from rankwise.fake.scheduler import RankState
from rankwise.fake.state import Attributes, Settings, Snapshots


class CudaGenerators:
    """CUDA's random generators. Reading them would initialise CUDA, so that is left to the test."""

    def __init__(self) -> None:
        self._saved: dict[int, list[torch.Tensor]] = {}

    def leave(self, rank: int) -> None:
        if torch.cuda.is_initialized():
            self._saved[rank] = [each.get_state() for each in torch.cuda.default_generators]

    def enter(self, rank: int) -> None:
        if rank in self._saved:
            for each, state in zip(torch.cuda.default_generators, self._saved[rank], strict=True):
                each.set_state(state)
        elif torch.cuda.is_initialized():
            # The rank last ran before CUDA started, so its torch.manual_seed never arrived.
            for each in torch.cuda.default_generators:
                each.manual_seed(torch.initial_seed())


class Tracing:
    """Lets other ranks run while one waits in the middle of torch.compile or FX tracing."""

    def __init__(self) -> None:
        self._suspended: dict[int, internal_state.SuspendedTracing] = {}

    def leave(self, rank: int) -> None:
        if internal_state.tracing():
            self._suspended[rank] = internal_state.SuspendedTracing()

    def enter(self, rank: int) -> None:
        if rank in self._suspended:
            self._suspended.pop(rank).resume()


def torch_states() -> list[RankState]:
    """Everything of torch's that is swapped at a handover."""
    generator = torch.default_generator
    return [
        Attributes(internal_state.global_variables()),
        Settings(
            [(torch.get_default_dtype, torch.set_default_dtype), *internal_state.global_flags()]
        ),
        Snapshots(generator.get_state, generator.set_state),
        CudaGenerators(),
        Tracing(),
    ]
