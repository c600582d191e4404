"""How one parameter is divided among the ranks: by rows, as `torch.chunk` does."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from shardwise.params.options import Options
from shardwise.state import Layout


@dataclass(frozen=True)
class RowLayout(Layout):
    """The layout of a parameter of `shard_module`, with the options of the first unit to own it."""

    options: Options = field(kw_only=True)

    @classmethod
    def of(cls, shape: tuple[int, ...], options: Options) -> "RowLayout":
        if not options.sharded:
            plain = Layout.replicated(shape, options.group)
        elif not shape:
            plain = Layout.on_rank(shape, 0, options.group)
        else:
            ranks = dist.get_world_size(options.group)
            most = -(-shape[0] // ranks)
            lengths = [max(0, min(most, shape[0] - rank * most)) for rank in range(ranks)]
            plain = Layout.split(shape, 0, lengths, options.group)
        return cls(shape, plain.boxes, options.group, options=options)

    def shard(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of this rank's shard. A scalar is sharded as a vector of one element."""
        box = self.boxes[dist.get_rank(self.group)]
        if self.options.sharded and not self.shape:
            return whole.view(1)[: box is not None]
        return whole if box is None else box.of(whole)


@torch.inference_mode(False)
def reshape_in_place(parameter: torch.Tensor, value: torch.Tensor) -> None:
    """Give a parameter new values of another shape, and no gradient.

    The object stays the same, so that ties and an optimiser made earlier still hold.
    """
    parameter.grad = None
    # While any graph through a leaf is alive, autograd expects gradients of the shape that it had
    # then. A change of dtype makes it look again.
    other = torch.float16 if parameter.dtype == torch.float32 else torch.float32
    parameter.data = parameter.new_empty(0, dtype=other)
    parameter.data = value
