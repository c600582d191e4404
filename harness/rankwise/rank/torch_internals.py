"""Every private name of torch that a rank uses, with the reason."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect

# The keys that a kernel at BackendSelect redispatches to. There is no public way to build a set.
BELOW_BACKEND_SELECT: Any = torch._C._dispatch_keyset_full_after(_BACKEND_SELECT)

# The id of the backward pass that this thread is in, or -1.
current_backward: Callable[[], int] = torch._C._current_graph_task_id


def prepare_dynamo() -> None:
    """DDP and the optimisers import it on first use, which takes each fresh rank over a second.

    `init_process_group` empties its caches, and freeing what they hold would copy pages in each.
    """
    rules = importlib.import_module("torch._dynamo.trace_rules")
    getattr(rules, "clear_lru_cache", lambda: None)()


def never_compile(function: Callable[..., Any]) -> None:
    """Keep torch.compile out of a function and all it calls, at no cost to each call.

    `torch.compiler.disable` does the same with a wrapper, which doubles the cost of observing.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # nor inline it into a compiled caller


def redispatcher(op: Any) -> Any:
    """`op.redispatch`, less a Python frame for each call."""
    return op._handle.redispatch_boxed


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in order, and one may add another. DDP waits for its buckets in one."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wrap_group_maker(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """`init_process_group`, `new_group` and `DeviceMesh` all make their groups in one function.

    It takes (size, rank, global ranks, backend, store, name, ...), with no global ranks for the
    default group, and returns (group, store).
    """
    helper = wrap(distributed_c10d._new_process_group_helper)
    vars(distributed_c10d)["_new_process_group_helper"] = helper


def use_debugger(make: Callable[[], object]) -> None:
    """For `dist.breakpoint`, whose own opens /dev/stdin. Older releases name the class."""
    for name in ("_make_distributed_pdb", "_DistributedPdb"):
        if hasattr(dist, name):
            setattr(dist, name, make)


def members_of(group: dist.ProcessGroup) -> Sequence[int] | None:
    """`get_process_group_ranks`, without raising for a group that torch does not list."""
    ranks = distributed_c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else list(ranks)


def count_groups() -> int:
    return len(distributed_c10d._world.pg_map)


def source_of(work: Any) -> int:
    """The group rank that a finished receive heard from. The public name is deprecated."""
    return int(work._source_rank())


def storage_key(tensor: torch.Tensor) -> int:
    """What functional collectives file their pending work under."""
    return int(tensor.untyped_storage()._cdata)


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def unbox_work(boxed: Any) -> dist.Work | None:
    return dist.Work.unbox(boxed)


def cuda_is_unusable_here() -> bool:
    """True in a child that was forked after its parent had touched the CUDA driver."""
    return bool(torch.cuda._is_in_bad_fork())
