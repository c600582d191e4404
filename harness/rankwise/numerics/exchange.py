"""All the communication of this package: objects and CPU tensors, over any backend."""

import math
import pickle
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from rankwise.dispatch import own
from rankwise.numerics.values import as_bytes
from rankwise.verdict.operation import OwnOp

Sent = TypeVar("Sent")
Form = tuple[tuple[int, ...], torch.dtype]

_ALIGNMENT = 16  # bytes can be viewed as a wider dtype only from a multiple of its size


class Exchange:
    """The ranks of one group. Ranks are numbered within it."""

    def __init__(
        self, asker: OwnOp, group: dist.ProcessGroup | None, near: torch.device | None
    ) -> None:
        """`near` is a device that the rank uses, for a backend that cannot carry CPU tensors."""
        if not dist.is_initialized():
            raise RuntimeError(
                f"{asker} compares what several ranks hold, but there is no process group. Use it "
                "in a ranked test, or after torch.distributed.init_process_group."
            )
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(
                f"Rank {dist.get_rank()} is not in the group that was given to {asker}. "
                "Call it on that group's ranks only."
            )
        self.size = dist.get_world_size(group)
        self._asker, self._group = asker, group
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        self._device = torch.device("cpu" if "cpu" in kinds else kinds[0])
        if near is not None and near.type == self._device.type:
            self._device = near

    def share(self, mine: Sent) -> list[Sent]:
        """Every rank's object, on every rank."""
        if self.size == 1:
            return [mine]
        pickled = torch.frombuffer(bytearray(pickle.dumps(mine)), dtype=torch.uint8)
        length = torch.tensor([len(pickled)])
        lengths = self.swap([[length]] * self.size, [[((1,), torch.int64)]] * self.size)
        forms: list[list[Form]] = [[((int(length),), torch.uint8)] for (length,) in lengths]
        received = self.swap([[pickled]] * self.size, forms)
        return [pickle.loads(each.numpy().tobytes()) for (each,) in received]

    def swap(
        self, outgoing: Sequence[Sequence[torch.Tensor]], incoming: Sequence[Sequence[Form]]
    ) -> list[list[torch.Tensor]]:
        """Send each rank its contiguous tensors, and get from each those of the given forms."""
        if self.size == 1:
            return [list(outgoing[0])]
        sent_sizes = [sum(_padded(each.nbytes) for each in tensors) for tensors in outgoing]
        received_sizes = [sum(_padded(_size(form)) for form in forms) for forms in incoming]
        sent_sizes[self.rank] = received_sizes[self.rank] = 0

        sent = torch.empty(sum(sent_sizes), dtype=torch.uint8)
        start = 0
        for rank, tensors in enumerate(outgoing):
            for tensor in tensors if rank != self.rank else ():
                sent[start : start + tensor.nbytes] = as_bytes(tensor)
                start += _padded(tensor.nbytes)

        arrived = torch.empty(sum(received_sizes), dtype=torch.uint8, device=self._device)
        sent = sent.to(self._device)
        with own.calls_of(self._asker):
            dist.all_to_all_single(arrived, sent, received_sizes, sent_sizes, group=self._group)
        arrived = arrived.cpu()

        received: list[list[torch.Tensor]] = [[] for _ in incoming]
        start = 0
        for rank, forms in enumerate(incoming):
            for shape, dtype in forms if rank != self.rank else ():
                size = _size((shape, dtype))
                received[rank].append(arrived[start : start + size].view(dtype).view(shape))
                start += _padded(size)
        received[self.rank] = list(outgoing[self.rank])
        return received


def _size(form: Form) -> int:
    shape, dtype = form
    return math.prod(shape) * dtype.itemsize


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
