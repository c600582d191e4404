"""A bucket's whole parameters on the compute device, from one forward to its backward."""

from typing import Protocol, cast

import torch

from shardwise import comm
from shardwise.params.bucket import Bucket
from shardwise.params.torch_private import set_version, version
from shardwise.tensor import ShardedTensor, pieces


class FullParams(Protocol):
    """The parameters as the modules' code sees them."""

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
        self._counted: list[torch.Tensor] = []  # one for each count of writes that autograd keeps
        self._versions: list[int] = []

    def prefetch(self) -> None:
        if not self._filled and self._pending is None:
            self._pending = self._bucket.gather(self._bucket.rows(), self._bucket.compute_dtype)

    def tensors(self) -> list[torch.Tensor]:
        self.prefetch()
        gathered = self._arrive()
        if gathered is not None:
            packing = self._bucket.packing
            if self._buffer is None:
                self._allocate(gathered.new_empty(packing.numel))
            else:
                self._buffer.untyped_storage().resize_(self._buffer.nbytes)
            packing.unpack(gathered, cast(torch.Tensor, self._buffer))
            for tensor, count in zip(self._counted, self._versions, strict=True):
                set_version(tensor, count)
            self._filled = True
        return [view.detach() for view in self._views]

    def free(self) -> None:
        self._arrive()
        if self._filled and self._buffer is not None:
            self._versions = list(map(version, self._counted))
            self._buffer.untyped_storage().resize_(0)
            # Should a backward reach these tensors before they are restored, autograd now raises,
            # where it would have read freed memory.
            torch.autograd.graph.increment_version(self._counted)
            self._filled = False

    def forget(self) -> None:
        self._arrive()
        if self._filled:
            self._buffer, self._views, self._filled = None, [], False
            self._counted, self._versions = [], []

    def holds(self, tensor: torch.Tensor) -> bool:
        tensor = pieces.piece_of(tensor)
        if self._buffer is None or type(tensor) is not torch.Tensor:
            return False
        dense = tensor.layout == torch.strided
        return dense and tensor.untyped_storage() is self._buffer.untyped_storage()

    def was_written(self) -> bool:
        return list(map(version, self._counted)) != self._versions

    def _allocate(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer
        self._views = self._bucket.for_compute(self._bucket.packing.views(buffer))
        sharded = [view for view in self._views if isinstance(view, ShardedTensor)]
        self._counted = [] if buffer.is_inference() else [buffer, *sharded]
        self._versions = [0] * len(self._counted)

    def _arrive(self) -> torch.Tensor | None:
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        gathered = pending.wait()
        self._bucket.packing.check(gathered)
        return gathered


class _Local:
    """Parameters that are whole already, and are copied only to move or cast them."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []

    def prefetch(self) -> None:
        pass

    def tensors(self) -> list[torch.Tensor]:
        if not self._tensors:
            device, dtype = self._bucket.options.device, self._bucket.compute_dtype
            moved = [rows.detach().to(device, dtype) for rows in self._bucket.rows()]
            self._tensors = self._bucket.for_compute(moved)
            self._versions = [0 if t.is_inference() else version(t) for t in self._tensors]
        return [tensor.detach() for tensor in self._tensors]

    def forget(self) -> None:
        self._tensors = []

    free = forget

    def holds(self, tensor: torch.Tensor) -> bool:
        return False

    def was_written(self) -> bool:
        lost = False
        parameters = self._bucket.parameters
        for tensor, before, parameter in zip(
            self._tensors, self._versions, parameters, strict=False
        ):
            if tensor.is_inference() or version(tensor) == before:
                continue
            if (tensor.device, tensor.dtype) != (parameter.device, parameter.dtype):
                lost = True
            elif isinstance(parameter, ShardedTensor):
                # The write reached its memory, and backward must see that as for a plain one.
                torch.autograd.graph.increment_version(parameter)
        return lost
