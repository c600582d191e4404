"""Shows each pretend node only its share of a test's real GPUs."""

import os
from collections.abc import Sequence

from rankwise.rank.messages import Placement


def with_share_of_gpus(placement: Placement, leased: Sequence[int]) -> Placement:
    """Code that picks its GPU by `LOCAL_RANK` would otherwise use one that is not leased to it."""
    layout, rank = placement.layout, placement.rank
    if rank is None or (layout.init and layout.nodes == 1):
        return placement
    node = placement.node_of(rank)
    neighbours = range(rank - node.local_rank, rank - node.local_rank + node.local_size)
    ordinals = list(dict.fromkeys(leased[each % len(leased)] for each in neighbours))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # the ordinals count its entries
    names = [visible.split(",")[each].strip() if visible else str(each) for each in ordinals]
    environment = {**placement.environment, "CUDA_VISIBLE_DEVICES": ",".join(names)}
    return placement._replace(gpus=tuple(range(len(names))), environment=environment)
