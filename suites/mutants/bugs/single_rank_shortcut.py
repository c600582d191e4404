"""With one rank, `summon_full_params` skips the writeback and the move back to the CPU."""

CASE = "test_cpu_offload.py"
FAILS_AT = (1,)
KINDS = ("error",)
CAUGHT_BY = (
    "AssertionError: offloaded shards must rest on the CPU",
    "AssertionError: a write must persist if and only if written back",
)


def apply(patch):
    import torch.distributed as dist

    from shardwise.params import summon

    restore = summon._restore

    def restore_unless_alone(*args):
        # "The shard is the whole parameter, so there is nothing to put back."
        if dist.get_world_size() > 1:
            restore(*args)

    patch.setattr(summon, "_restore", restore_unless_alone)
