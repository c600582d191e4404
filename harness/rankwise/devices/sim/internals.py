"""Every private name of torch that the simulated device needs, each with its reason."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.backend_registration

from rankwise.devices.sim import pending_exception
from rankwise.patching import patch

_C: Any = torch._C

Operator = torch._ops.OpOverload
Kernel = Callable[..., Any]

# The only way to name the kernel that a redispatch should reach.
CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
SPARSE_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.SparseCPU)

# A kernel's own torch calls must not reach the user's function modes or `__torch_function__`.
without_torch_function = _C.DisableTorchFunction

# What `Work.get_future()` returns; the public `torch.futures.Future` is a subclass.
Future = _C.Future

# Its `__new__` is the one that `torch.UntypedStorage` inherits.
StorageBase = _C.StorageBase

# torch 2.10 and 2.11 lack this.
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

# The start of a C++ `StorageImpl`: its table of methods, counts, data pointer and size.
_StorageWords = ctypes.c_uint64 * 8

_CPU_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)

# Builds a sparse tensor around the indices and values that it is given, with no copy.
sparse_from_parts = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default

# `Tensor.to` would return the tensor itself where no copy is needed.
to_copy = torch.ops.aten._to_copy.default


class _Guard(_C._acc.DeviceGuard):  # type: ignore[misc]
    """The device guard, which torch may call while an exception is pending.

    Autograd does that when a backward hook raises, from a destructor, where a failure aborts the
    process. A lookup that misses would lose the exception, so there is no instance dict.
    """

    __slots__ = ()
    type_ = staticmethod(pending_exception.setting_aside(_C._autograd.DeviceType.PrivateUse1))


class _Engine(_C._ImperativeEngine):  # type: ignore[misc]
    """Autograd's entry point, which raises the exception that `_Guard` set aside."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run_backward(*args, **kwargs)
        except SystemError:  # "returned NULL without setting an exception"
            error = pending_exception.take()
            if error is None:
                raise
        raise error


def claim_spare_device_type(name: str, module: object) -> None:
    """Name torch's spare device type. Only this function can do so without C++."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        name, module, device_guard=_Guard()
    )
    patch(
        torch.autograd.Variable,
        "_execution_engine",
        _Engine(),
        reason="an exception in a backward hook must survive sim's device guard",
    )


def spare_device_type() -> str | None:
    """The name that the spare device type was given, if it has been claimed."""
    name: str = _C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def blank_tensor(dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor on the spare device, which has no allocator to make one with."""
    tensor: torch.Tensor = _C._acc.create_empty_tensor((0,), dtype)
    return tensor


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """A storage that claims to be on `device`, over memory that it does not own."""
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(address, device, nbytes)
    return storage


def repoint(storage: Any, address: int, nbytes: int) -> None:
    """Move a storage from `storage_at` to other memory, under all the tensors that view it."""
    if not _CAN_SWAP:
        overwrite_storage(storage, address, nbytes)
        return
    # A swap is allowed only between equal sizes, or with an empty storage.
    storage._swap_data_ptr_(storage_at(0, storage.device, 0))
    storage._swap_data_ptr_(storage_at(address, storage.device, nbytes))


def require_repoint() -> None:
    """Raise now if `repoint` cannot work, and not in the middle of a test."""
    if not _CAN_SWAP:
        _storage_fields()


def overwrite_storage(storage: torch.UntypedStorage, address: int, nbytes: int) -> None:
    """Repoint a storage by writing to its C++ object. It owns no memory, so none is leaked."""
    address_index, size_index = _storage_fields()
    words = _StorageWords.from_address(storage._cdata)
    words[address_index] = address
    words[size_index] = nbytes


@functools.cache
def _storage_fields() -> tuple[int, int]:
    """Which words of a `StorageImpl` hold its address and its size, as a probe shows."""
    address, nbytes = 0x1234_5670, 0x7654_3210  # never read, and unlike any other field
    probe = storage_at(address, torch.device("cpu"), nbytes)
    words = list(_StorageWords.from_address(probe._cdata))
    if words.count(address) != 1 or words.count(nbytes) != 1:
        raise AttributeError("UntypedStorage has no '_swap_data_ptr_', and its layout is unknown")
    return words.index(address), words.index(nbytes)


def copy_lazy_bits(source: torch.Tensor, target: torch.Tensor) -> None:
    """Carry over a pending conjugation or negation, which `set_` leaves behind."""
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values. The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def schema(op: Operator) -> Any:
    """The operator's arguments, with their types and whether they are written to."""
    return op._schema


def takes_numbers_as_tensors(op: Operator) -> bool:
    """Whether Python may pass a number where this operator's schema says Tensor."""
    return bool(_C._should_allow_numbers_as_tensors(op.overloadpacket.__name__))


def operators_with_kernel(key: str) -> set[str]:
    """The operators that have a kernel registered at this very dispatch key."""
    return set(_C._dispatch_get_registrations_for_dispatch_key(key))


def without_cpu_autocast() -> Any:
    """A context in which `torch.autocast("cpu")` does not apply. The public one is slow."""
    return _C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST)
