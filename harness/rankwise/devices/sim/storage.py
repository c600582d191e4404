"""Backs each storage on the device with one on the host, and converts tensors between the two.

A conversion copies nothing: both tensors view the same memory. The device's storage owns the
host's, and the way back is weak, so bytes are credited as soon as the last tensor goes.
"""

import weakref
from typing import Any

import torch

from rankwise.devices.account import account_in_use
from rankwise.devices.sim import internals
from rankwise.patching import patch

NAME = "sim"
HOST = torch.device("cpu")

_aten = torch.ops.aten
_set_storage = _aten.set_.source_Storage_storage_offset
_resize_host_storage = torch.UntypedStorage.resize_


class _Allocation:
    """The host memory behind one storage on the device, charged for as long as that lives."""

    __slots__ = ("account", "charged", "host")

    def __init__(self, host: torch.UntypedStorage) -> None:
        self.host = host
        self.account = account_in_use()
        self.charged = host.nbytes()
        self.account.charge(self.charged)

    def __del__(self) -> None:
        self.account.charge(-self.charged)


def device() -> torch.device:
    return torch.device(NAME, 0)


def is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == NAME


def is_host_view(tensor: torch.Tensor) -> bool:
    """Whether this CPU tensor views memory that belongs, or belonged, to the device."""
    if tensor.is_sparse:
        return hasattr(tensor, "_sim_view")
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "_sim_owner")


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the memory of one on the device."""
    if tensor.is_sparse:
        indices, values = internals.sparse_parts(tensor)
        view = _sparse_like(tensor, to_host(indices), to_host(values))
        view._sim_view = True  # type: ignore[attr-defined]
        return view
    host = _host_storage(tensor.untyped_storage())
    if not host.nbytes() and tensor.numel():
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} on sim was used after its storage was freed. "
            "Resize the storage back, or gather the parameter, before using it."
        )
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    view.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj() or tensor.is_neg():
        internals.copy_lazy_bits(tensor, view)
    return view


def to_device(view: torch.Tensor) -> torch.Tensor:
    """A tensor on the device that takes over the memory of a CPU tensor."""
    if view.is_sparse:
        indices, values = internals.sparse_parts(view)
        return _sparse_like(view, to_device(indices), to_device(values))
    if view.layout != torch.strided:
        raise NotImplementedError(
            f"sim has no {view.layout} tensors. Use a strided or sparse COO one, or another device."
        )
    tensor = internals.blank_tensor(view.dtype)
    _view_same_memory(tensor, view)
    if view.is_conj() or view.is_neg():
        internals.copy_lazy_bits(view, tensor)
    return tensor


def update_from_host(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """Bring `tensor` up to date after a kernel wrote to its host view, and maybe resized it."""
    if tensor.is_sparse:
        # A sparse kernel may replace its output's indices and values, not only write to them.
        _aten.copy_sparse_to_sparse_.default.redispatch(
            internals.SPARSE_CPU_KEYS, tensor, to_device(view)
        )
    elif tensor.shape != view.shape or tensor.stride() != view.stride():
        _follow_resize(tensor.untyped_storage())
        _view_same_memory(tensor, view)


def route_storage_methods() -> None:
    """Replace the storage methods that would call the device's allocator, as it has none."""
    reason = "sim has no allocator in C++"
    patch(torch.UntypedStorage, "__new__", staticmethod(_new_storage), reason=reason)
    patch(torch.UntypedStorage, "resize_", _resize_storage, reason=reason)
    patch(torch.UntypedStorage, "new", _empty_storage_like, reason=reason)


def _empty_storage_like(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch.UntypedStorage(device=storage.device)


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    where = kwargs.get("device")
    if where is None or torch.device(where).type != NAME:
        return internals.StorageBase.__new__(cls, *args, **kwargs)
    return _device_storage(internals.StorageBase.__new__(cls, *args))


def _resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if storage.device.type == NAME:
        _resize_host_storage(_host_storage(storage), size)
        _follow_resize(storage)
    else:
        _resize_host_storage(storage, size)
    return storage


def _host_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    allocation: _Allocation | None = getattr(storage, "_sim_allocation", None)
    if allocation is None:
        # torch made this one over another's memory, as it does to pickle or slice a storage.
        return internals.storage_at(storage.data_ptr(), HOST, storage.nbytes())
    return allocation.host


def _device_storage(host: Any) -> torch.UntypedStorage:
    """The device's storage over this host storage, made and charged for if there is none."""
    known = getattr(host, "_sim_owner", None)
    storage: Any = known() if known else None
    if storage is None:
        storage = internals.storage_at(host.data_ptr(), device(), host.nbytes())
        storage._sim_allocation = _Allocation(host)
        host._sim_owner = weakref.ref(storage)
    return storage  # type: ignore[no-any-return]


def _follow_resize(storage: Any) -> None:
    """Point the device's storage at its host storage, which was resized, and charge for that."""
    allocation: _Allocation = storage._sim_allocation
    nbytes = allocation.host.nbytes()
    allocation.account.charge(nbytes - allocation.charged)
    allocation.charged = nbytes
    internals.repoint(storage, allocation.host.data_ptr(), nbytes)


def _view_same_memory(tensor: torch.Tensor, view: torch.Tensor) -> None:
    # The CPU's kernel only edits metadata, so it serves for a tensor on any device.
    storage = _device_storage(view.untyped_storage())
    _set_storage.redispatch(
        internals.CPU_KEYS, tensor, storage, view.storage_offset(), view.shape, view.stride()
    )


def _sparse_like(model: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    tensor: torch.Tensor = internals.sparse_from_parts(
        model.sparse_dim(),
        model.dense_dim(),
        model.shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=model.is_coalesced(),
    )
    return tensor
