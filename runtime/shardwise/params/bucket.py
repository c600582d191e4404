"""Parameters of one dtype that are gathered together."""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from shardwise import comm
from shardwise.params.offload import Uploader
from shardwise.params.options import Options
from shardwise.params.packing import Packing
from shardwise.params.rows import RowLayout
from shardwise.params.slots import Slot
from shardwise.state import layout_of


def row_layout(parameter: torch.Tensor) -> RowLayout:
    return cast(RowLayout, layout_of(parameter))


class Bucket:
    """Some sharded parameters and the slots that hold them.

    A tied parameter may be in several buckets. Each gathers it and reduces its own part of the
    gradient, and autograd adds the parts.
    """

    def __init__(self, slots: Sequence[Slot], options: Options) -> None:
        self.options = options
        self.parameters: list[nn.Parameter] = list(dict.fromkeys(s.parameter for s in slots))
        places = {parameter: index for index, parameter in enumerate(self.parameters)}
        self._slots = [(slot, places[slot.parameter]) for slot in slots]
        self.packing = Packing([row_layout(parameter) for parameter in self.parameters])
        self.uploader: Uploader | None = None

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.options.param_dtype or self.parameters[0].dtype

    def trainable(self) -> tuple[int, ...]:
        return tuple(i for i, parameter in enumerate(self.parameters) if parameter.requires_grad)

    def summoned(self) -> bool:
        return any(row_layout(parameter).summoned for parameter in self.parameters)

    def gather(self, shards: Sequence[torch.Tensor], dtype: torch.dtype) -> comm.Pending:
        """Start to gather the parameters, or tensors shaped like them, on the compute device."""
        gather = functools.partial(self.packing.gather, dtype=dtype)
        # Backends fill the result from threads of their own, which are not in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            if shards[0].device == self.options.device:
                return gather(shards)
            if self.uploader is None:
                return gather([shard.to(self.options.device) for shard in shards])
            return self.uploader.start(shards, gather)

    def install(self, guest: object, tensors: Sequence[torch.Tensor]) -> None:
        """Make the modules see these tensors in place of the parameters, until `uninstall`."""
        for slot, index in self._slots:
            slot.check()
            slot.put(guest, tensors[index])

    def uninstall(self, guest: object) -> None:
        for slot, _ in self._slots:
            slot.remove(guest)
