"""On the meta device, where there is nothing to copy, all ranks get the same processor object."""

from shardwise.serving import served

CASE = "test_per_rank_processors.py"
FAILS_AT = (2, 3, 4)
KINDS = ("error",)
CAUGHT_BY = ("AssertionError: the graph lost a rank's processor",)


def apply(patch):
    own_copy = served._own_copy

    def shared_on_meta(processor, device):
        return processor if device.type == "meta" else own_copy(processor, device)

    patch.setattr(served, "_own_copy", shared_on_meta)
