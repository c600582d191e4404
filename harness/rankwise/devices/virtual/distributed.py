"""The two places where torch.distributed needs more of the devices than CUDA's rules."""

import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise.devices.virtual import internals, jobs, races, state, storage
from rankwise.importing import after_import


def adapt() -> None:
    internals.around_setting_up_a_mesh(_set_up_cuda_mesh)
    watch = functools.partial(internals.around_writing_back, _write_back)
    after_import(internals.FSDP1_UNSHARDING, watch)


def _set_up_cuda_mesh(set_up: Callable[[], object]) -> object:
    """A mesh selects the rank's GPU if CUDA has not started. Virtual GPUs start at once."""
    group = set_up()
    if not state.has_used_a_gpu() and dist.get_backend() != "fake":
        guess = dist.get_rank() % torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", guess)))
    return group


def _write_back(write: Callable[[], None], shard: torch.Tensor) -> None:
    """End FSDP1's `summon_full_params`. It counts as a write only if it changes the shard.

    A backward that follows does not wait for it, which does no harm while the bytes stay the same.
    """
    if shard.is_cuda:
        with internals.unobserved():
            now = storage.host_view(shard).view(torch.uint8).numpy()
        jobs.finish_ahead(shard.device)
        before = now.tobytes()
        with races.unchecked():
            write()
        jobs.finish_ahead(shard.device)
        if now.tobytes() == before:
            return
    write()
