"""Row-wise routing builds its block size with `torch.tensor(...)` in `forward`."""

import torch

from shardwise.serving import served, stored

CASE = "test_no_anonymous_constants.py"
FAILS_AT = (1, 2, 3, 4)
KINDS = ("error",)
CAUGHT_BY = ("anonymous: ['_tensor_constant0']",)


def apply(patch):
    route = served.ServedEmbeddings._route

    def route_with_inline_tensor(self, layout, bags):
        if layout.sharding != "row_wise":
            return route(self, layout, bags)
        shares = stored.split_rows(bags, torch.tensor(layout.block_size), len(layout.shards))
        return {rank: shares[rank] for rank in range(len(layout.shards))}

    patch.setattr(served.ServedEmbeddings, "_route", route_with_inline_tensor)
