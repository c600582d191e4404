"""Finds a module's GPU, for the calls whose ranks must agree on it.

NCCL carries votes and objects on the current GPU. A program that names its GPU everywhere, and
never calls `torch.cuda.set_device`, would send them from GPU 0 on every rank.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from shardwise import comm
from shardwise.state.layout import layout_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_the_modules_gpu(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make the GPU of its `device=`, or else of its module, current while `function` runs."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with comm.on_gpu(_devices([*args, *kwargs.values()], kwargs.get("device"))):
            return function(*args, **kwargs)

    return call


def compute_device(parameter: torch.Tensor) -> torch.device:
    """Where the parameter is used. An offloaded one rests elsewhere."""
    layout = layout_of(parameter)
    return (layout and layout.compute_device) or parameter.device


def _devices(arguments: Iterable[object], given: Any) -> Iterable[torch.device]:
    if given is not None:
        with contextlib.suppress(RuntimeError, TypeError):  # the call refuses it on every rank
            return [torch.device(given)]
    modules = (each for each in arguments if isinstance(each, nn.Module))
    return (compute_device(parameter) for module in modules for parameter in module.parameters())
