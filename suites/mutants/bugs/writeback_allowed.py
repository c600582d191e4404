"""`rank0_only=True` accepts `writeback=True`, and so keeps only rank 0's shard of a write."""

CASE = "test_rank0_only.py"
FAILS_AT = (1, 2, 3, 4)
KINDS = ("error",)
CAUGHT_BY = ("DID NOT RAISE",)


def apply(patch):
    from shardwise.params import summon

    patch.setattr(summon, "_refuse_writeback_on_rank0", lambda writeback, rank0_only: None)
