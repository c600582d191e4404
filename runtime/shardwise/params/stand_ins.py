"""What a forward finds in place of an inner unit's parameters, under `mesh=`.

A module may read a weight of a unit that is not running, as a head that is tied to an embedding
does. It must get the whole weight, and its gradient must be averaged. So each such parameter is
replaced by a tensor that gathers the unit when it is first computed with.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from shardwise.params.bucket import Bucket
from shardwise.params.forward import Forward
from shardwise.params.nested import map_leaves
from shardwise.params.torch_private import as_plain_tensors, outside_transforms
from shardwise.tensor.torch_private import make_wrapper

_PROPERTIES = """device dtype grad_fn is_cpu is_cuda is_leaf is_meta is_sparse layout ndim
    requires_grad shape"""
_METHODS = "__hash__ __len__ dim element_size is_complex is_floating_point numel size"
# What can be answered without the values, and so by one rank alone.
_DESCRIBING = (
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
)


class StandIn(torch.Tensor):
    """Has the shape, dtype and device of the gathered parameter, and turns into it in any op."""

    fetch: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _DESCRIBING:
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        args, kwargs = map_leaves(fetched, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.dtype}{list(self.shape)})"


class StandIns:
    """Those of one bucket. `start` begins to gather it."""

    def __init__(self, bucket: Bucket, start: Callable[[], Forward | None]) -> None:
        self._bucket = bucket
        self._start = start
        self._made_for: object = None
        self._stand_ins: list[torch.Tensor] = []
        # By whether autograd was recording.
        self._loans: dict[bool, tuple[Forward, list[torch.Tensor]]] = {}
        self.installed = False

    def install(self) -> None:
        bucket = self._bucket
        kind = bucket.compute_dtype, bucket.trainable()
        if kind != self._made_for:
            self._made_for = kind
            self._stand_ins = [self._make(index) for index in range(len(bucket.parameters))]
        self.installed = True
        bucket.install(self, self._stand_ins)

    def uninstall(self) -> None:
        self._bucket.uninstall(self)
        loans, self._loans, self.installed = self._loans, {}, False
        for forward, _ in loans.values():
            forward.end_loan()

    @torch.inference_mode(False)
    def _make(self, index: int) -> StandIn:
        bucket, parameter = self._bucket, self._bucket.parameters[index]
        stand_in = make_wrapper(
            StandIn,
            parameter.shape,
            dtype=bucket.compute_dtype,
            device=bucket.options.device,
            requires_grad=parameter.requires_grad,
        )
        with as_plain_tensors():
            stand_in.fetch = functools.partial(self._fetch, index)
            if parameter.requires_grad:
                # An autograd.Function records its arguments themselves, without asking them.
                stand_in.register_hook(_refuse)  # type: ignore[no-untyped-call]
        return stand_in

    def _fetch(self, index: int) -> torch.Tensor:
        recording = torch.is_grad_enabled()
        if recording not in self._loans:
            with outside_transforms():
                forward = self._start() if self.installed else None
                if forward is None:
                    _refuse()
                self._loans[recording] = forward, forward.lend()
        _, tensors = self._loans[recording]
        return tensors[index]


def fetched(leaf: Any) -> Any:
    """The gathered parameter for a stand-in, and anything else as it is."""
    return leaf.fetch() if isinstance(leaf, StandIn) else leaf


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "A forward read a parameter of an inner sharded module, and kept it or passed it to an "
        "autograd.Function, where it cannot be gathered. Use parameter.clone() there, or leave "
        "that module to be sharded as part of the one that reads it."
    )
