"""How the owner of a sharded parameter describes it to the rest of shardwise.

The owner registers an `nn.Parameter` under the parameter's unsharded name on *every* rank, and
calls `set_layout` on it. The parameter holds this rank's box of the whole tensor, or has no
elements if the rank holds nothing. In return:

- the state dict and checkpoint functions save and load it, and its optimiser state;
- `clip_grad_norm_` counts each element of its gradient once, dense or sparse;
- `shard_module` on a parent leaves it alone, so the owner must average its gradient itself.

A parameter that every rank holds whole, and whose gradient the owner averages, takes
`Layout.replicated`. A parameter with no layout is taken to be the same on every rank,
unless it is a `ShardedTensor`, which describes itself.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

# Kept on the parameter and not on its module, so that all modules that share it see one layout.
_ATTRIBUTE = "_shardwise_layout"


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor: where it starts in each dimension, and how long it is."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of this part of `whole`."""
        spans = zip(self.offsets, self.sizes, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in spans)]


@dataclass(frozen=True)
class Layout:
    """Who holds what of one tensor. It is the same on every rank.

    `boxes` has an entry for each rank of `group`: None or an empty box if it holds nothing. Any
    two are equal or disjoint, and together they cover `shape`.
    """

    shape: tuple[int, ...]
    boxes: tuple[Box | None, ...]
    group: dist.ProcessGroup | None = None
    summoned: bool = False  # inside `summon_full_params`, where the boxes do not hold

    @classmethod
    def replicated(cls, shape: Sequence[int], group: dist.ProcessGroup | None = None) -> "Layout":
        """Every rank holds all of it."""
        whole = Box((0,) * len(shape), tuple(shape))
        return cls(tuple(shape), (whole,) * dist.get_world_size(group), group)

    @classmethod
    def on_rank(
        cls, shape: Sequence[int], rank: int, group: dist.ProcessGroup | None = None
    ) -> "Layout":
        """One rank of the group holds all of it."""
        whole = Box((0,) * len(shape), tuple(shape))
        ranks = range(dist.get_world_size(group))
        return cls(tuple(shape), tuple(whole if r == rank else None for r in ranks), group)

    @classmethod
    def split(
        cls,
        shape: Sequence[int],
        dim: int,
        lengths: Sequence[int],
        group: dist.ProcessGroup | None = None,
    ) -> "Layout":
        """Rank r holds the next `lengths[r]` indices of dimension `dim`."""
        boxes, offsets, sizes = [], [0] * len(shape), list(shape)
        for length in lengths:
            sizes[dim] = length
            boxes.append(Box(tuple(offsets), tuple(sizes)))
            offsets[dim] += length
        return cls(tuple(shape), tuple(boxes), group)

    @property
    def box(self) -> Box | None:
        """What this rank holds; None if that is nothing."""
        box = self.boxes[dist.get_rank(self.group)]
        return box if box is not None and box.numel else None

    @property
    def compute_device(self) -> torch.device | None:
        """Where the owner uses the parameter; None if that is wherever it rests."""
        return None

    @property
    def is_source(self) -> bool:
        """Whether this rank is the first to hold its box, and so the one to save or count it."""
        box = self.box
        return box is not None and self.boxes.index(box) == dist.get_rank(self.group)

    @functools.cached_property
    def cut_dims(self) -> tuple[int, ...]:
        """The dimensions along which some rank holds some of the elements, and not all."""
        boxes = self.sources().values()
        dims = enumerate(self.shape)
        return tuple(dim for dim, n in dims if any(box.sizes[dim] != n for box in boxes))

    def sources(self) -> dict[int, Box]:
        """Each box that has elements, under the first rank that holds it."""
        first: dict[Box, int] = {}
        for rank, box in enumerate(self.boxes):
            if box is not None and box.numel:
                first.setdefault(box, rank)
        return {rank: box for box, rank in first.items()}


def set_layout(parameter: torch.Tensor, layout: Layout) -> None:
    """Declare that `parameter` is this rank's part of the tensor that `layout` describes."""
    setattr(parameter, _ATTRIBUTE, layout)


def layout_of(parameter: torch.Tensor) -> Layout | None:
    """The parameter's layout, or None if nothing has sharded it."""
    layout: Layout | None = getattr(parameter, _ATTRIBUTE, None)
    return layout


def layouts_of(parameters: Iterable[torch.Tensor]) -> list[Layout]:
    """The layouts of parameters that all have one. It makes no Python call for each."""
    return list(map(operator.attrgetter(_ATTRIBUTE), parameters))
