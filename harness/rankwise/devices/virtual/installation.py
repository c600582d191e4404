"""Adds the devices to torch."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

import torch

from rankwise.devices.virtual import (
    build,
    callbacks,
    compiling,
    distributed,
    internals,
    kernels,
    legacy_types,
    races,
    runtime,
    state,
    storage,
    streams,
)
from rankwise.devices.virtual.library import native
from rankwise.support import relying_on

MAX_DEVICES = 64  # kMaxDevices

_count = 0


def installed() -> int:
    """How many virtual GPUs this process has."""
    return _count


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def install(
    count: int, *, is_users: Callable[[str], bool], announce: Callable[[str], object] = _to_stderr
) -> None:
    """Give this process, and its forks, `count` cuda devices for good.

    `is_users` says whether a file is the user's, for the lines of a race. `announce` gets a line
    if there is compiling to wait for.
    """
    global _count
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"there can be 1 to {MAX_DEVICES} virtual GPUs, not {count}.")
    if count == _count:
        return
    if _count:
        raise RuntimeError(
            f"this process already has {_count} virtual GPUs, so it cannot have {count}. "
            "Ask for one number throughout."
        )
    if torch.cuda.is_initialized():
        raise RuntimeError(
            "virtual GPUs take the place of CUDA, but this process has already used a real GPU. "
            "Ask for them before anything runs on cuda."
        )
    native.load(build.library(announce))
    if torch.backends.cuda.is_built():
        # Somebody's CUDA extension must not reach a real GPU with the addresses of host memory.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        legacy_types.make_callable()
    with relying_on("torch", "virtual GPUs"):
        callbacks.register()
        native.claim_cuda(races.classifier(is_users))
        internals.keep_backward_on_its_thread()
        native.add_devices(count)
        kernels.register()
        internals.replace_streams(streams.StreamBase, streams.EventBase)
        internals.replace_runtime(runtime.Runtime(count))
        runtime.add_generators(count)
        runtime.profile_the_cpu_alone()
        storage.route_storage_methods()
        storage.watch_saving()
        compiling.replace_compilers()
        distributed.adapt()
    os.register_at_fork(after_in_child=state.after_fork)
    _count = count


def give_way_to_sim() -> None:
    """Hide the devices from this process. They work only as torch's one accelerator."""

    def refuse() -> NoReturn:
        raise RuntimeError(
            'a test on sim has no virtual GPUs. Pass device="accelerator" or "cuda" to use them.'
        )

    internals.hide_runtime(refuse)
