"""Runs hooks around the ways in which a caller learns that a call has ended."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankwise.dispatch import internals
from rankwise.dispatch.hooks import Chain, Stage
from rankwise.patching import patch

_FUNCTIONAL = "_c10d_functional"

Method = Callable[..., Any]
# Takes the tensors that are waited for, and the function that does the waiting.
WaitForTensors = Callable[[Sequence[torch.Tensor], Callable[[], object]], object]
TensorHook = Callable[[WaitForTensors, Sequence[torch.Tensor], Callable[[], object]], object]

_tensor_chain: Chain[[Sequence[torch.Tensor], Callable[[], object]], object] = Chain(
    lambda tensors, wait: wait()
)


def add_hook(owner: type, name: str, stage: Stage, hook: Method) -> None:
    """Pass Python's calls to a method of one of torch's classes, such as `Work`, through `hook`.

    It takes `proceed`, the object, and the method's arguments. C++ does not pass it.
    """
    _intercept(owner, name).add(stage, hook)


def add_tensor_hook(stage: Stage, hook: TensorHook) -> None:
    """Pass each wait for the result of a functional collective through `hook`."""
    _register_kernels()
    _tensor_chain.add(stage, hook)


@functools.cache
def _intercept(owner: type, name: str) -> Chain[..., Any]:
    original = getattr(owner, name)
    chain: Chain[..., Any] = Chain(original)

    @internals.untraced
    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        return chain.run(*args, **kwargs)

    patch(owner, name, method, reason="it is how Python waits for a call, or takes its result")
    return chain


@functools.cache  # which also keeps the library, whose kernels go when it does
def _register_kernels() -> torch.library.Library:
    operators = getattr(torch.ops, _FUNCTIONAL)
    names = ["wait_tensor"]
    if hasattr(operators, "wait_tensors"):
        names.append("wait_tensors")
    library = torch.library.Library(_FUNCTIONAL, "IMPL")
    for name in names:
        kernel = _kernel_for(getattr(operators, name).default)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _kernel_for(overload: internals.Overload) -> Method:
    redispatch = internals.redispatcher(overload)

    @internals.untraced
    def kernel(keys: internals.Keys, awaited: torch.Tensor | list[torch.Tensor]) -> object:
        tensors = awaited if isinstance(awaited, list) else [awaited]
        wait = functools.partial(redispatch, keys & internals.BELOW_BACKEND_SELECT, awaited)
        return _tensor_chain.run(tensors, wait)

    return kernel
