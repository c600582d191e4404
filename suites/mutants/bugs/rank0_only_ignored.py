"""`rank0_only=True` still refuses writeback, but makes the parameters whole on every rank."""

CASE = "test_rank0_only.py"
FAILS_AT = (2, 3, 4)
KINDS = ("error",)
CAUGHT_BY = ("AssertionError: this must stay a shard",)


def apply(patch):
    from shardwise.params import summon

    patch.setattr(summon, "_keeps_whole", lambda bucket, rank0_only: True)
