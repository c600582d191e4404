"""Runs `torch.compile` without Triton, and refuses what only a real GPU can run."""

import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

import torch

from rankwise.devices.virtual import internals
from rankwise.importing import after_import
from rankwise.patching import patch

_REASON = "it needs a real GPU"


def refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{what} cannot run on virtual GPUs. Run this on a real GPU.")

    return refuse


def replace_compilers() -> None:
    internals.divert_inductor(_takes_from_inductor)
    internals.refuse_what_needs_a_gpu(refusal)
    after_import("torch._dynamo", internals.reset_without_inductor)
    after_import("triton.runtime.jit", _refuse_triton)
    after_import("triton.runtime.autotuner", _refuse_tuning)
    after_import("torch.utils.cpp_extension", _refuse_extensions)


def _takes_from_inductor(tensors: Sequence[torch.Tensor]) -> bool:
    if not any(tensor.is_cuda for tensor in tensors):
        return False
    warnings.warn(
        'on virtual GPUs, torch.compile runs its default backend as "aot_eager": graphs are '
        "captured and differentiated, but no kernel is generated.",
        stacklevel=1,
    )
    return True


def _refuse_triton(module: ModuleType) -> None:
    patch(module.JITFunction, "run", refusal("Triton kernels"), reason=_REASON)


def _refuse_tuning(module: ModuleType) -> None:
    patch(module.Autotuner, "run", refusal("Triton kernels"), reason=_REASON)


def _refuse_extensions(module: ModuleType) -> None:
    internals.refuse_cuda_extensions(module, refusal("CUDA C++"))
