"""Under `rank0_only=True` the other ranks skip the gather, which needs their shards."""

CASE = "test_rank0_only.py"
FAILS_AT = (2, 3, 4)
KINDS = ("deadlock", "mismatch")
CAUGHT_BY = ("all_gather",)


def apply(patch):
    from shardwise.params import summon

    wholes = summon._wholes

    def wholes_if_kept(bucket, shards, device):
        return [] if device is None else wholes(bucket, shards, device)

    patch.setattr(summon, "_wholes", wholes_if_kept)
