"""A bucket's whole parameters on the compute device, from one forward to its backward."""

from typing import Protocol

import torch

from shardwise import comm
from shardwise.params.bucket import Bucket
from shardwise.params.torch_private import set_version, version


class FullParams(Protocol):
    def prefetch(self) -> None:
        """Start to fetch the parameters, unless they are here or on their way."""

    def tensors(self) -> list[torch.Tensor]:
        """Wait for the parameters. They have no history and need no gradient."""

    def free(self) -> None:
        """Give the memory back, even if autograd has saved the tensors. A fetch restores them."""

    def forget(self) -> None:
        """Let go of the tensors, which stay valid for as long as something else holds them."""

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `free` would take this tensor's memory."""

    def was_written(self) -> bool:
        """Whether something wrote to a copy of a parameter, and so not to the parameter."""


def full_params(bucket: Bucket) -> FullParams:
    return _Gathered(bucket) if bucket.options.sharded else _Local(bucket)


class _Gathered:
    """Views of one buffer, whose storage shrinks to nothing between uses."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._pending: comm.Pending | None = None
        self._buffer: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._filled = False
        self._version = 0

    def prefetch(self) -> None:
        if not self._filled and self._pending is None:
            self._pending = self._bucket.gather(self._bucket.parameters, self._bucket.compute_dtype)

    def tensors(self) -> list[torch.Tensor]:
        self.prefetch()
        if (gathered := self._arrive()) is not None:
            packing = self._bucket.packing
            if self._buffer is None:
                self._buffer = gathered.new_empty(packing.numel)
                self._views = packing.views(self._buffer)
            else:
                self._buffer.untyped_storage().resize_(self._buffer.nbytes)
            packing.unpack(gathered, self._buffer)
            if not self._buffer.is_inference():
                set_version(self._buffer, self._version)
            self._filled = True
        return [view.detach() for view in self._views]

    def free(self) -> None:
        self._arrive()
        if self._filled and self._buffer is not None:
            self._version = version(self._buffer)
            self._buffer.untyped_storage().resize_(0)
            # Should a backward reach these tensors before they are restored, autograd now raises,
            # where it would have read freed memory.
            torch.autograd.graph.increment_version(self._buffer)
            self._filled = False

    def forget(self) -> None:
        self._arrive()
        if self._filled:
            self._buffer, self._views, self._filled = None, [], False

    def holds(self, tensor: torch.Tensor) -> bool:
        if self._buffer is None or type(tensor) is not torch.Tensor:
            return False
        dense = tensor.layout == torch.strided
        return dense and tensor.untyped_storage() is self._buffer.untyped_storage()

    def was_written(self) -> bool:
        if self._buffer is None or self._buffer.is_inference():
            return False
        return version(self._buffer) != self._version

    def _arrive(self) -> torch.Tensor | None:
        pending, self._pending = self._pending, None
        return None if pending is None else pending.wait()


class _Local:
    """Parameters that are whole already, and are copied only to move or cast them."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._tensors: list[torch.Tensor] = []

    def prefetch(self) -> None:
        pass

    def tensors(self) -> list[torch.Tensor]:
        if not self._tensors:
            device, dtype = self._bucket.options.device, self._bucket.compute_dtype
            self._tensors = [p.detach().to(device, dtype) for p in self._bucket.parameters]
        return [tensor.detach() for tensor in self._tensors]

    def forget(self) -> None:
        self._tensors = []

    free = forget

    def holds(self, tensor: torch.Tensor) -> bool:
        return False

    def was_written(self) -> bool:
        return any(
            (copy.device, copy.dtype) != (parameter.device, parameter.dtype)
            and not copy.is_inference()
            and version(copy) > 0
            for copy, parameter in zip(self._tensors, self._bucket.parameters, strict=False)
        )
