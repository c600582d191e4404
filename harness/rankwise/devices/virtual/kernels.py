"""The operators that the CPU's kernels cannot serve, written in terms of those that they can."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankwise.devices import recurrent
from rankwise.devices.virtual import attention, batch_norm, internals, plans
from rankwise.devices.virtual.library import native
from rankwise.patching import patch

Kernel = Callable[..., Any]


def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    address = internals.address_of(tensor.untyped_storage())
    native.record_stream(address, stream.device_index, stream.stream_id)


def _histogram(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """CUDA's also counts integers, and makes the host wait only if it must find the range."""
    if min == max:
        torch.cuda.current_stream(input.device).synchronize()
    values = input if input.is_floating_point() else input.double()
    return torch.histc(values, bins, min, max, out=values.new_empty(bins)).to(input.dtype)


def _in_float32(name: str) -> Kernel:
    """An operator whose CPU kernel takes no float16 or bfloat16."""
    op = internals.operator(f"aten::{name}")

    def widen(value: object) -> object:
        is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if isinstance(value, Tensor) and is_half else value

    return lambda *arguments: op(*map(widen, arguments)).to(arguments[0].dtype)


def _in_dtype(product: Kernel) -> Kernel:
    """A matrix product whose last argument is the dtype of its result."""

    def kernel(*arguments: Any, **options: Any) -> Any:
        *factors, dtype = arguments
        return product(*(factor.to(dtype) for factor in factors), **options)

    return kernel


def _from_half(name: str) -> Kernel:
    """A softmax that reads float16 and writes float32, as under autocast."""
    op = internals.operator(f"aten::{name}")
    return lambda input, dim, widen: op(input.float() if widen else input, dim, False)


def _back_to_half(name: str) -> Kernel:
    op = internals.operator(f"aten::{name}")
    return lambda grad, output, dim, dtype: op(grad, output, dim, grad.dtype).to(dtype)


ON_DEVICE: dict[str, Kernel] = {
    "record_stream": _record_stream,
    "histc": _histogram,
    # The CPU's result has no memory behind it.
    "_efficientzerotensor": torch.ops.aten.zeros.default,
    # ctc_loss asks whether each of these libraries can serve it.
    **{
        f"_use_{library}_ctc_loss{overload}": lambda *args: False
        for library in ("cudnn", "miopen")
        if hasattr(torch.ops.aten, f"_use_{library}_ctc_loss")
        for overload in ("", ".Tensor")
    },
    "mm.dtype": _in_dtype(torch.mm),
    "bmm.dtype": _in_dtype(torch.bmm),
    "addmm.dtype": _in_dtype(torch.addmm),
    "baddbmm.dtype": _in_dtype(torch.baddbmm),
    "batch_norm_stats": batch_norm.statistics,
    "batch_norm_gather_stats_with_counts": batch_norm.merge_statistics,
    "batch_norm_elemt": batch_norm.normalize,
    "batch_norm_backward_reduce": batch_norm.sum_gradients,
    "batch_norm_backward_elemt": batch_norm.input_gradient,
    "_scaled_dot_product_flash_attention": attention.flash,
    "_scaled_dot_product_flash_attention_backward": attention.flash_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
}

# Autograd derives their backward from what they call.
ABOVE_AUTOGRAD: dict[str, Kernel] = {
    "scaled_dot_product_attention": attention.choose_and_run,
    "_thnn_fused_lstm_cell": recurrent.lstm_cell,
    "_thnn_fused_gru_cell": recurrent.gru_cell,
    "_fused_rms_norm": functools.partial(internals.decompose, "aten::_fused_rms_norm"),
}

# Tried when the CPU's kernel refuses its arguments, so that other calls stay out of Python.
SECOND_WAYS: dict[str, Kernel] = {
    "_softmax": _from_half("_softmax"),
    "_log_softmax": _from_half("_log_softmax"),
    "_softmax_backward_data": _back_to_half("_softmax_backward_data"),
    "_log_softmax_backward_data": _back_to_half("_log_softmax_backward_data"),
    **{
        name + way: _in_float32(name + way)
        for name in ("avg_pool3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
        for way in ("", "_backward")
    },
}


def _take(name: str, key: str) -> None:
    operator, _, overload = name.encode().partition(b".")
    native.take_operator(operator, overload, key.encode())


def _take_compiled_operators() -> None:
    """Give them the device's kernel too, which runs the CPU's or else refuses."""
    for name in internals.operators_in_cuda_cpp():
        _take(name, "CUDA")


def _watch_loading() -> None:
    load: Callable[[str], None] = torch.ops.load_library

    def load_library(path: str) -> None:
        load(path)
        _take_compiled_operators()

    patch(torch.ops, "load_library", load_library, reason="a library may bring kernels for CUDA")


def register() -> None:
    # The device's kernel is also the fallback, but that would lose to a composite kernel.
    for layout in ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor"):
        names = internals.aten_operators(f"{layout}CPU") | internals.aten_operators(f"{layout}CUDA")
        for name in names if layout else names | plans.CHOOSING_BY_DEVICE:
            _take(name, f"{layout}CUDA")
    if torch.backends.cuda.is_built():
        _take_compiled_operators()
        _watch_loading()

    library = internals.lasting_library("aten", "IMPL")
    tables = {
        "CUDA": {**ON_DEVICE, **ABOVE_AUTOGRAD},
        "AutogradCUDA": ABOVE_AUTOGRAD,
        "PrivateUse3": SECOND_WAYS,  # kSecondWay
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for key, kernels in tables.items():
            for name, kernel in kernels.items():
                plain = internals.without_autocast(kernel)
                library.impl(name, internals.never_compiled(plain), key)
