"""The result of communication that has started and may not have ended."""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist


class Pending:
    """A tensor on its way. Call `wait` once or more; never drop it unwaited."""

    def __init__(
        self,
        works: Iterable[dist.Work | None],
        finish: Callable[[], torch.Tensor],
        reading: torch.Tensor | None = None,
    ) -> None:
        self._works = [work for work in works if work is not None]
        self._reading = reading  # the backend may read this memory until the wait ends
        self._outcome: Callable[[], torch.Tensor] | torch.Tensor = finish

    def wait(self) -> torch.Tensor:
        """Return the tensor, ready for use on the current stream."""
        if not isinstance(self._outcome, torch.Tensor):
            # On CUDA, backends communicate on streams of their own, and this is what makes the
            # current stream wait for them. Each work is dropped, as it holds on to its buffers.
            while self._works:
                self._works.pop(0).wait()
            self._reading = None
            self._outcome = self._outcome()
        return self._outcome
