"""Every private name of torch that the virtual NCCL needs, each with its reason."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise.patching import patch

_C: Any = torch._C  # torch's stubs lack most of these names
_native: Any = _C._distributed_c10d
_c10d: Any = dist.distributed_c10d
_REASON = "virtual GPUs have an NCCL of their own"

_VERSION = 2 << 32 | 27 << 16 | 3  # packed as `torch.cuda.nccl.version()` expects
DEFAULT_TIMEOUT = timedelta(minutes=10)
NCCL = dist.ProcessGroup.BackendType.NCCL
CUDA = torch.device("cuda")
# Taken before any hook: the observer would count this look as the test's.
future_of: Callable[[dist.Work], Any] = dist.Work.get_future
value_of: Callable[[Any], Any] = _C.Future.value

# The options of each call that reduces.
_REDUCING = ("Allreduce", "AllreduceCoalesced", "Reduce", "ReduceScatter")
_latest = threading.local()


def replace_nccl(backend: type) -> None:
    """Have torch build `backend` wherever it would build its own."""
    for owner in (dist, _c10d, _native):
        patch(owner, "ProcessGroupNCCL", backend, reason=_REASON, new=True)
    patch(_c10d, "_NCCL_AVAILABLE", True, reason=_REASON)
    for owner in (_c10d, dist.constants):
        patch(owner, "default_pg_nccl_timeout", DEFAULT_TIMEOUT, reason=_REASON)
    patch(_C, "_nccl_version", lambda: _VERSION, reason=_REASON, new=True)
    patch(_C, "_nccl_version_suffix", lambda: b"", reason=_REASON, new=True)
    if hasattr(_c10d, "_register_nccl_backend"):
        _register_by_name(backend)
    _leave_unwrapped(backend)
    _note_reduce_ops()


def _register_by_name(backend: Any) -> None:
    """Newer releases have several NCCLs, each a plugin with a function that makes it."""

    def create(request: Any, options: Any) -> Any:
        options = options or backend.Options()
        options._timeout = request.timeout
        options.global_ranks_in_group = request.global_ranks_in_group
        options.group_name = request.group_id
        return backend(request.store, request.group_rank, request.group_size, options)

    for kind in ("nccl", "nccl2", "nccl_lazy"):
        patch(_c10d, f"_create_{kind}_process_group", create, reason=_REASON, new=True)
    _c10d.Backend._plugins.pop("NCCL", None)
    _c10d._register_nccl_backend(use_legacy=False)
    split_source = _c10d._get_split_source

    def split_source_in_cpp(*args: Any) -> Any:
        """It goes into a field that takes only a C++ backend, and only for a rank to join in."""
        source = split_source(*args)
        return None if isinstance(source, backend) else source

    patch(_c10d, "_get_split_source", split_source_in_cpp, reason=_REASON)


def _leave_unwrapped(backend: type) -> None:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL wraps a backend in C++, to make checks that we make too."""
    wrap = _c10d._create_process_group_wrapper

    def wrap_unless_virtual(wrapped_pg: object, *args: object, **kwargs: object) -> object:
        return wrapped_pg if isinstance(wrapped_pg, backend) else wrap(wrapped_pg, *args, **kwargs)

    patch(_c10d, "_create_process_group_wrapper", wrap_unless_virtual, reason=_REASON)


def _note_reduce_ops() -> None:
    """An operator does not show Python the factor of a PREMUL_SUM, so it is caught on its way."""
    for name in _REDUCING:
        options = getattr(_native, f"{name}Options")
        inherited = options.reduceOp

        def note(self: object, reduce_op: object, store: Any = inherited.fset) -> None:
            store(self, reduce_op)
            _latest.reduce_op = reduce_op

        patch(options, "reduceOp", property(inherited.fget, note), reason=_REASON)


def take_factor(boxed: object) -> float | torch.Tensor | None:
    """The factor of the PREMUL_SUM that this thread is launching."""
    noted = vars(_latest).pop("reduce_op", None)
    unbox = getattr(dist.ReduceOp, "unbox", None)
    reduce_op: Any = unbox(boxed) if unbox else noted
    if not isinstance(reduce_op, dist.ReduceOp):
        return None
    state: Any = reduce_op.__getstate__()  # type: ignore[attr-defined, unused-ignore]
    factor: float | torch.Tensor | None = state[1]
    return factor


def placeholder(rank: int, size: int) -> object:
    """What C++ holds in place of the backend. It keeps the group's name, and takes no call."""
    options = _native.FakeProcessGroup.Options()
    options.error_on_collective = True
    return _native.FakeProcessGroup._create_internal(rank, size, options)


def new_group(store: dist.Store, rank: int, size: int, backends: dict[str, Any]) -> Any:
    """A process group that torch does not list, with a backend for each kind of device."""
    group: Any = _native.ProcessGroup(store, rank, size)
    group._set_default_backend(NCCL)
    for device, backend in backends.items():
        kind = NCCL if device == "cuda" else dist.ProcessGroup.BackendType.GLOO
        group._register_backend(torch.device(device), kind, backend)
    return group


def name_group(group: Any, name: str, description: str) -> None:
    group._set_group_name(name)
    group._set_group_desc(description)


def device_types(group: Any) -> list[str]:
    return [device.type for device in group._device_types]


def work_of(future: object) -> dist.Work:
    """A work that is all C++, so that it lasts as long as C++ holds it."""
    work: dist.Work = _native._create_work_from_future(future)
    return work


def is_gloo_on_cuda(group: Any) -> bool:
    return "cuda" in device_types(group) and group._get_backend(CUDA).name() == "gloo"


def sequence_number(backend: Any) -> int:
    """Return how many calls a backend has had, by the name that torch gives that method."""
    return int(backend._get_sequence_number_for_group())


def override_timeout(options: Any, timeout: timedelta | None) -> timedelta:
    """Give a backend's options this timeout, if there is one, and return what they then have."""
    options._timeout = timeout or options._timeout
    in_force: timedelta = options._timeout
    return in_force
