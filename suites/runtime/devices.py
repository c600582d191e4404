"""The device for a test that holds on any, and so runs on the CPU unless the run has GPUs."""

from rankwise.rank import context


def gpu():
    """`rank_device` if that is a GPU. Else None, which as `device=` asks for the default."""
    rank = context.running
    return rank.device if rank and rank.device.type == "cuda" else None
