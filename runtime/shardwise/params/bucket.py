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
from shardwise.params.tags import Tag
from shardwise.state import layouts_of


class Bucket:
    """Some sharded parameters and the slots that hold them.

    A tied parameter may be in several buckets. Each gathers it and reduces its own part of the
    gradient, and autograd adds the parts.
    """

    def __init__(self, slots: Sequence[Slot], options: Options, owner: str) -> None:
        self.options = options
        self.parameters: list[nn.Parameter] = list(dict.fromkeys(s.parameter for s in slots))
        places = {parameter: index for index, parameter in enumerate(self.parameters)}
        self._slots = [(slot, places[slot.parameter]) for slot in slots]
        self.tag = Tag(options.seed, owner)
        self.packing = Packing(self.layouts(), self.tag)
        self.uploader: Uploader | None = None

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.options.param_dtype or self.parameters[0].dtype

    def layouts(self) -> list[RowLayout]:
        """Read anew each time, as a summon and tensor parallelism around a unit replace them."""
        return cast(list[RowLayout], layouts_of(self.parameters))

    def trainable(self) -> tuple[int, ...]:
        return tuple(i for i, parameter in enumerate(self.parameters) if parameter.requires_grad)

    def summoned(self) -> bool:
        return any(layout.summoned for layout in self.layouts())

    def rows(self) -> list[torch.Tensor]:
        """This rank's rows of each parameter, as plain tensors."""
        pairs = zip(self.layouts(), self.parameters, strict=True)
        rows = [layout.rows(parameter) for layout, parameter in pairs]
        if self.options.grid is not None:
            for device in {shard.device for shard in rows} - {self.options.resting_device}:
                _refuse_device(device, self.options.device)
        return rows

    def for_compute(self, gathered: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What the modules are to see, given the gathered parameters."""
        pairs = zip(self.layouts(), gathered, strict=True)
        return [layout.for_compute(tensor) for layout, tensor in pairs]

    def gather(self, shards: Sequence[torch.Tensor], dtype: torch.dtype) -> comm.Pending:
        """Start to gather `rows`, or tensors shaped like them, on the compute device."""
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


def _refuse_device(found: torch.device, compute: torch.device) -> None:
    if found.type == "meta":
        raise RuntimeError(
            "This sharded module's parameters are on 'meta'. Call module.to_empty(device=...), "
            "and then initialise or load them."
        )
    raise RuntimeError(
        f"This sharded module computes on {compute}, but its parameters were moved to {found}. "
        "Pass that device to shard_module, as device=."
    )
