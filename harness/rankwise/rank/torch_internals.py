"""Every private name of torch that a rank uses, with the reason.

The supervisor imports this module too, so nothing is looked up on import.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from rankwise.patching import patch

# Frames that are known by name. `test_canaries.py` fails when torch renames one.

# The innermost Python frame while DDP's reducer starts a bucket.
RUNS_BACKWARD = "_engine_run_backward"
# The file of the innermost Python frame while a functional collective starts.
CALLS_OPERATORS = "torch/_ops.py"
# Callers of C++ code that makes a call and waits for it.
WAIT_IN_CPP = frozenset(
    {
        "_distributed_broadcast_coalesced",
        "_pre_forward",
        "_sync_params_and_buffers",
        "_verify_param_shape_across_processes",
    }
)
# Files that are on the stack while torch.compile writes to its caches.
COMPILER_FILES = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/")

# What DDP and the optimisers import on first use, which takes over a second.
DYNAMO = "torch._dynamo"
# What torch.compile goes on to import, which takes as long again. None of them starts a thread or
# a process, or changes a setting, so one test does not notice that another has needed them.
COMPILER_MODULES = (
    "torch._dynamo.backends.debugging",
    "torch._dynamo.repro.after_dynamo",
    "torch._dynamo.repro.after_aot",
    "torch.export._trace",
    "torch._inductor.pattern_matcher",
)


def check_names() -> None:
    """Raise AttributeError now, not in a test, if torch lacks what the functions below use."""
    attrgetter(
        "distributed.distributed_c10d._world.pg_group_ranks",
        "distributed.distributed_c10d._world.pg_map",
        "distributed.distributed_c10d._world.group_count",
        "distributed.ProcessGroup._device_types",
        "distributed.ProcessGroup._get_backend",
        "distributed.Work._source_rank",
        "UntypedStorage._cdata",
    )(torch)


def import_ahead(name: str) -> None:
    """Import `DYNAMO`, or one of `COMPILER_MODULES`, in a process that is about to fork.

    `init_process_group` empties dynamo's caches, and freeing what they hold would copy pages in
    each rank process, so they are emptied here.
    """
    rules = importlib.import_module("torch._dynamo.trace_rules")
    importlib.import_module("torch.distributed.tensor")
    importlib.import_module(name)
    if hasattr(rules, "clear_lru_cache"):
        rules.clear_lru_cache()


def use_debugger(make: Callable[[], object]) -> None:
    """Give `dist.breakpoint` another debugger. Older releases name the class, not a function."""
    for name in ("_make_distributed_pdb", "_DistributedPdb"):
        if hasattr(dist, name):
            patch(dist, name, make, reason="its debugger opens /dev/stdin, which a rank lacks")


def around_making_a_store(make: Callable[..., dist.Store]) -> None:
    """Give `make` torch's function that makes a store for env:// or tcp://, and its arguments."""
    module = importlib.import_module("torch.distributed.rendezvous")
    around = functools.partial(make, module._create_c10d_store)
    patch(module, "_create_c10d_store", around, reason="rank 0 already serves MASTER_PORT")


def wrap_archive_writer(around: Callable[[Callable[[], None], object], None]) -> None:
    """Call `around(open_it, target)` as `torch.save` starts on a path or an open file."""
    writer = torch._C.PyTorchFileWriter
    original = writer.__init__

    def open_archive(self: Any, target: Any, *args: Any) -> None:
        around(lambda: original(self, target, *args), target)

    patch(writer, "__init__", open_archive, reason="no audit event tells of this file")


def around_selecting_a_gpu(select: Callable[[Callable[[int], None], int], None]) -> None:
    """Give `select` torch's function that sets the current GPU, and its argument."""
    for name in ("_cuda_setDevice", "_accelerator_setDeviceIndex"):
        around = functools.partial(select, getattr(torch._C, name))
        patch(torch._C, name, around, reason="a rank may take RANK for its GPU's index")


def members_of(group: dist.ProcessGroup) -> Sequence[int] | None:
    """Do as `get_process_group_ranks`, without raising for a group that torch does not list."""
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def count_groups() -> tuple[int, int]:
    """Return how many groups exist, and how many were ever made. Torch names the next by these."""
    return len(distributed_c10d._world.pg_map), distributed_c10d._world.group_count


def holds(group: object, backend: object) -> bool:
    """Say whether a process group hands the calls of some device to this backend."""
    if not isinstance(group, dist.ProcessGroup) or isinstance(backend, dist.ProcessGroup):
        return False
    return any(group._get_backend(device) is backend for device in group._device_types)


def has_nccl(group: Any) -> bool:
    """Say whether NCCL carries a group's calls on cuda. Newer releases have several of it."""
    cuda = torch.device("cuda")
    return cuda in group._device_types and "nccl" in group._get_backend(cuda).name()


def keeps_work_in_cpp(caller: FrameType | None) -> bool:
    """Say whether a call from this frame is one whose work never reaches Python."""
    if caller is None or caller.f_code.co_filename.endswith(CALLS_OPERATORS):
        return True
    return caller.f_code.co_name in (RUNS_BACKWARD, *WAIT_IN_CPP)


def timeout_setters() -> list[tuple[type, str]]:
    """Return each class and method by which this torch lets a group's timeout be changed."""
    owners = (dist.ProcessGroup, dist.ProcessGroupGloo)
    names = ("set_timeout", "_set_default_timeout")
    return [(owner, name) for owner in owners for name in names if hasattr(owner, name)]


def free_cublas_workspaces() -> None:
    """They are megabytes that no tensor holds, but that `memory_allocated` counts."""
    cuda: Any = torch._C
    cuda._cuda_clearCublasWorkspaces()


def timeout_of(backend: Any) -> timedelta:
    timeout: timedelta = backend.options._timeout
    return timeout


def source_of(work: dist.Work) -> int:
    """Return the group rank that a finished receive heard from. The public name is deprecated."""
    return work._source_rank()


def storage_key(tensor: torch.Tensor) -> int:
    """Return what functional collectives file their pending work under."""
    return int(tensor.untyped_storage()._cdata)


def cuda_is_unusable_here() -> bool:
    """Say whether this is a child that was forked after its parent had touched the CUDA driver."""
    return bool(torch.cuda._is_in_bad_fork())
