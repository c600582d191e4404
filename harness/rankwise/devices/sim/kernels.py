"""Chooses the device's kernel for each of torch's own operators."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from rankwise.devices import recurrent
from rankwise.devices.sim import host_call, internals, storage
from rankwise.devices.sim.internals import Kernel, Operator

DENSE = "PrivateUse1"
SPARSE = "SparsePrivateUse1"
AUTOGRAD = "AutogradPrivateUse1"

# Their CPU kernels touch metadata alone, so they serve for a tensor on any device.
_DENSE_METADATA = """
    as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to
    set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor
""".split()  # noqa: SIM905
_SPARSE_METADATA = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty.memory_format
    empty_like _indices _values indices values sparse_dim dense_dim _dimI _dimV _nnz is_coalesced
    _coalesced_ copy_ copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_
    resize_as_sparse_ zero_
""".split()  # noqa: SIM905


def find(qualified_name: str) -> Operator:
    """The operator called `namespace::name` or `namespace::name.overload`."""
    namespace, _, rest = qualified_name.partition("::")
    name, _, overload = rest.partition(".")
    op: Operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    return op


def aten_kernels() -> Iterator[tuple[str, str, Kernel]]:
    """(operator, dispatch key, kernel) for all that the fallback, `host_call.run`, cannot serve."""
    dense: dict[str, Kernel] = {
        **{name: _on_host(name) for name in _shadowed("CPU")},
        # These two pick a kernel by device in C++, and know of none for this one.
        "convolution": _on_host("convolution"),
        "convolution_backward": _on_host("convolution_backward"),
        **{name: _on_metadata(name, internals.CPU_KEYS) for name in _DENSE_METADATA},
        "copy_": _copy,
        "_to_copy": _to_copy,
        "set_": lambda tensor: tensor.set_(torch.UntypedStorage(device=tensor.device)),
        # The CPU's has no memory behind it to take over.
        "_efficientzerotensor": torch.ops.aten.zeros.default,
        "record_stream": lambda tensor, stream: None,
        "_has_compatible_shallow_copy_type": _can_swap_data,
    }
    sparse: dict[str, Kernel] = {
        **{name: _on_host(name) for name in _shadowed("SparseCPU")},
        **{name: _on_metadata(name, internals.SPARSE_CPU_KEYS) for name in _SPARSE_METADATA},
        "_to_copy": _to_copy,
    }
    autograd: dict[str, Kernel] = {
        "_has_compatible_shallow_copy_type": _can_swap_data,
        "_thnn_fused_lstm_cell": recurrent.lstm_cell,
        "_thnn_fused_gru_cell": recurrent.gru_cell,
    }
    for key, kernels in {DENSE: dense, SPARSE: sparse, AUTOGRAD: autograd}.items():
        for name, kernel in kernels.items():
            yield name, key, kernel


def _shadowed(key: str) -> list[str]:
    """Operators with a kernel at `key` whose generic kernel would win over a fallback.

    The generic one is slower, rounds differently, and for some only raises.
    """
    having = internals.operators_with_kernel
    generic = having("CompositeExplicitAutograd") | having("CompositeExplicitAutogradNonFunctional")
    names = (having(key) & generic) - having("CompositeImplicitAutograd")
    return sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def _on_host(name: str) -> Kernel:
    """A kernel that runs the CPU's on host views of the tensors."""
    return functools.partial(host_call.run, find(f"aten::{name}"))


def _on_metadata(name: str, keys: torch.DispatchKeySet) -> Kernel:
    """A kernel that runs the CPU's on the device's own tensors."""
    return functools.partial(find(f"aten::{name}").redispatch, keys)


def _host_side(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and storage.is_on_device(value):
        return storage.to_host(value)
    return value


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    with internals.without_torch_function():
        _host_side(target).copy_(_host_side(source))
    return target


def _to_copy(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    with internals.without_torch_function():
        where = options.get("device") or tensor.device
        stays = where.type == storage.NAME
        options.update(device=storage.HOST if stays else where, non_blocking=False, pin_memory=None)
        copy: torch.Tensor = internals.to_copy(_host_side(tensor), **options)
        return storage.to_device(copy) if stays else copy


def _can_swap_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `tensor.data = other` is allowed, as it is between the CPU and CUDA."""
    kinds = {tensor.device.type, other.device.type}
    return tensor.layout == other.layout and kinds <= {"cpu", storage.NAME}
