"""`cpu_offload` is accepted and never acted on."""

CASE = "test_cpu_offload.py"
FAILS_AT = (1, 2, 3, 4)
KINDS = ("error",)
CAUGHT_BY = ("AssertionError: offloaded shards must rest on the CPU",)


def apply(patch):
    from shardwise.params.options import Options

    patch.setattr(Options, "resting_device", property(lambda options: options.device))
