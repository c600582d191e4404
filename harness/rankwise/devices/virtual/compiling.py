"""Runs `torch.compile` without Triton, and refuses what only a real GPU can run."""

import importlib.abc
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

from rankwise.devices.virtual import internals
from rankwise.patching import patch

_REASON = "it needs a real GPU"


def refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{what} cannot run on virtual GPUs. Run this on a real GPU.")

    return refuse


def replace_compilers() -> None:
    internals.divert_inductor(_takes_from_inductor)
    internals.refuse_what_needs_a_gpu(refusal)
    _after_import("triton.runtime.jit", _refuse_triton)
    _after_import("triton.runtime.autotuner", _refuse_tuning)
    _after_import("torch.utils.cpp_extension", _refuse_extensions)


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


def _after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Change a module that is too slow to import for all who never use it."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, change))


class _ImportWatch(importlib.abc.MetaPathFinder):
    """Changes one module as soon as it has been imported."""

    def __init__(self, name: str, change: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._change = change
        self._finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self._change(module)

        patch(spec.loader, "exec_module", execute_and_change, reason="imports have no other hook")
        found: ModuleSpec = spec
        return found
