"""The devices' bytes as the host sees them, and the storage methods that a CPU build leaves out."""

from typing import Any

import torch

from rankwise.devices.virtual import internals
from rankwise.devices.virtual.library import native
from rankwise.patching import patch


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over a dense device tensor's bytes. Using it is not checked, and never waits.

    It keeps the bytes valid, but not the device's allocation, which is freed as it would have been.
    """
    if not tensor.is_cuda or tensor.layout != torch.strided:
        raise ValueError(f"expected a dense tensor on cuda, not {tensor.layout} on {tensor.device}")
    last = tensor.storage_offset() + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise torch.AcceleratorError(
            "CUDA error: an illegal memory access was encountered. A tensor of shape "
            f"{list(tensor.shape)} reaches past its storage on {tensor.device}, which was freed or "
            "shrunk."
        )
    with internals.unobserved():
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    native.view_on_host(internals.address_of(tensor), internals.address_of(view))
    return view


def _allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def watch_saving() -> None:
    """Make `torch.save` of pinned memory count as a read. It calls no operator itself."""

    def note_read(storage: Any) -> None:
        if isinstance(storage, torch.UntypedStorage) and storage.device.type == "cpu":
            with internals.unobserved():
                _allocate(0, storage.device).set_(storage).resolve_neg()  # See plans.py.

    # It is asked first for the location of every storage, and leaves the answer to the others.
    torch.serialization.register_package(-1, note_read, lambda storage, location: None)


def route_storage_methods() -> None:
    inherited_new: Any = torch.UntypedStorage.__new__
    inherited_resize: Any = torch.UntypedStorage.resize_

    def new(cls: type, *args: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return inherited_new(cls, *args, **options)
        contents = args[0] if args else options.get("size", 0)
        with internals.unobserved():
            if isinstance(contents, int):
                return _allocate(contents, device).untyped_storage()
            return torch.tensor(contents, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "cuda" or not storage.resizable():
            return inherited_resize(storage, size)
        with internals.unobserved():
            resized = _allocate(size, storage.device)
            kept = min(size, storage.nbytes())
            if kept:
                resized[:kept] = _allocate(0, storage.device).set_(storage)[:kept]
            other = resized.untyped_storage()
        native.swap_storages(internals.address_of(storage), internals.address_of(other))
        return storage

    reason = "torch's own calls CUDA, or is compiled out"
    new_method = staticmethod(internals.never_compiled(new))
    patch(torch.UntypedStorage, "__new__", new_method, reason=reason)
    patch(torch.UntypedStorage, "resize_", internals.never_compiled(resize_), reason=reason)
