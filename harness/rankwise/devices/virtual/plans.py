"""Says how the device's kernel is to run each operator, the first time that it meets it.

A plan is a letter for the route, and one for each argument. native/kernel.h has the same letters.
"""

from enum import Enum
from typing import Any

import torch

from rankwise.devices.virtual import internals


class Route(Enum):
    """What is done with a call."""

    AS_IS = "a"  # The CPU's kernel gets the device's tensors: it leaves their bytes to others.
    EMPTY = "e"  # It allocates, and launches nothing.
    KERNEL = "k"
    SYNCS = "s"  # On CUDA, the host waits for the stream to learn a value or a size.
    COPY = "c"


class Role(Enum):
    """What is done with an argument."""

    IGNORED = "-"
    READ = "r"
    WRITTEN = "w"
    RESIZED = "z"
    STATISTIC = "t"  # Batch norm writes it in training, though its schema does not say so.
    READ_ANYWHERE = "h"  # CUDA, too, accepts it from the CPU.
    INDICES = "i"  # The same. The host waits for indices from the CPU, or a mask on the GPU.
    ASSIGNED = "v"  # Read. If it is a number under one mask, the host does not wait.
    GENERATOR = "g"
    SIZE_HINT = "n"  # The host waits unless it is given.


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# These have one kernel for all devices, which would call CUDA's from C++.
CHOOSING_BY_DEVICE = _aten("copy_ convolution convolution_backward")

METADATA = _aten(
    "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to set_"
)
SPARSE_METADATA = _aten("""
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty empty_like _indices
    _values indices values sparse_dim dense_dim _dimI _dimV _nnz is_coalesced _coalesced_ copy_
    copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_ zero_ clone
""")
ALLOCATING = _aten("empty empty_strided resize_")
# Those that torch's tags leave out.
SYNCING = _aten("_coalesce _to_sparse _unique unique_dim_consecutive nonzero masked_select")

ROLES = {
    ("aten::resize_", "self"): Role.RESIZED,
    ("aten::index", "indices"): Role.INDICES,
    ("aten::_index_put_impl_", "indices"): Role.INDICES,
    ("aten::_index_put_impl_", "values"): Role.ASSIGNED,
    ("aten::native_batch_norm", "running_mean"): Role.STATISTIC,
    ("aten::native_batch_norm", "running_var"): Role.STATISTIC,
    ("aten::batch_norm_update_stats", "running_mean"): Role.WRITTEN,
    ("aten::batch_norm_update_stats", "running_var"): Role.WRITTEN,
    ("aten::repeat_interleave", "output_size"): Role.SIZE_HINT,
    ("aten::_ctc_loss", "targets"): Role.READ_ANYWHERE,
    ("aten::_ctc_loss", "input_lengths"): Role.READ_ANYWHERE,
    ("aten::_ctc_loss", "target_lengths"): Role.READ_ANYWHERE,
    ("aten::_ctc_loss_backward", "targets"): Role.READ_ANYWHERE,
    ("aten::_ctc_loss_backward", "input_lengths"): Role.READ_ANYWHERE,
    ("aten::_ctc_loss_backward", "target_lengths"): Role.READ_ANYWHERE,
}


def plan(name: str, overload: str, sparse: bool) -> str:
    op = internals.operator(name, overload)
    arguments = internals.arguments_of(op)
    if name == "aten::resolve_neg":
        # It is all that can be seen of tolist() and numpy() reading pinned memory.
        return Route.AS_IS.value + Role.READ.value
    if _is_passed_on(op, name, sparse):
        return Route.AS_IS.value + Role.IGNORED.value * len(arguments)
    roles = [_role(name, argument) for argument in arguments]
    return "".join(each.value for each in (_route(op, name, roles), *roles))


def _is_passed_on(op: internals.Operator, name: str, sparse: bool) -> bool:
    if name in (SPARSE_METADATA if sparse else METADATA):
        return True
    if name in CHOOSING_BY_DEVICE or internals.has_kernel(op, "SparseCPU" if sparse else "CPU"):
        return False
    if internals.is_composite(op):
        return True
    raise NotImplementedError(
        f"{op} cannot run on virtual GPUs: they compute with the CPU's kernels, and it has none. "
        "CUDA C++ needs a real GPU."
    )


def _route(op: internals.Operator, name: str, roles: list[Role]) -> Route:
    if name == "aten::copy_":
        return Route.COPY
    if name in ALLOCATING:
        return Route.EMPTY
    if Role.INDICES in roles or Role.SIZE_HINT in roles:
        return Route.KERNEL
    depends_on_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return Route.SYNCS if name in SYNCING or depends_on_values & set(op.tags) else Route.KERNEL


def _role(name: str, argument: Any) -> Role:
    if (name, argument.name) in ROLES:
        return ROLES[name, argument.name]
    if "Generator" in str(argument.type):
        return Role.GENERATOR
    is_written = argument.alias_info is not None and argument.alias_info.is_write
    return Role.WRITTEN if is_written else Role.READ
