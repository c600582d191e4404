"""One call of an op, as a rule sees it: with meta tensors of the unsharded shapes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from shardwise.tensor import torch_private
from shardwise.tensor.keys import concrete
from shardwise.tensor.spec import Spec
from shardwise.tensor.torch_private import Op


class RejectedError(Exception):
    """The op's meta kernel refused the arguments."""


class Call:
    """`call["dim"]` is an argument, by its name in the op's schema."""

    def __init__(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], specs: Sequence[Spec]
    ) -> None:
        self.op, self.specs = op, tuple(specs)
        self._args, self._kwargs = args, kwargs
        self._schema = {argument.name: argument for argument in torch_private.schema(op).arguments}
        given = [*zip(self._schema, args, strict=False), *kwargs.items()]
        # For each operand, the argument that it is or is in.
        self.names = [
            name
            for name, value in given
            for item in (value if isinstance(value, list | tuple) else [value])
            if isinstance(item, torch.Tensor)
        ]
        self.written = tuple(n for n, name in enumerate(self.names) if self._writes_to(name))

    @cached_property
    def operands(self) -> list[torch.Tensor]:
        """The tensor arguments in order, with those in lists among them."""
        return [spec.stand_in() for spec in self.specs]

    @cached_property
    def results(self) -> list[torch.Tensor | None]:
        """What the op returns, flattened. For an op that writes, the operands that it writes to."""
        if self.written:
            return [self.operands[n] for n in self.written]
        args, kwargs = self._on_meta
        if kwargs.get("device") is not None or kwargs.get("pin_memory"):
            kwargs = kwargs | {"device": "meta", "pin_memory": None}
        try:
            return flat_results(self.op(*args, **kwargs))
        except Exception as error:
            if self.op.is_view:
                raise
            raise RejectedError from error

    @property
    def result(self) -> torch.Tensor:
        return next(result for result in self.results if result is not None)

    def __getitem__(self, name: str) -> Any:
        args, kwargs = self._on_meta
        given = dict(zip(self._schema, args, strict=False)) | kwargs
        return given.get(name, self._schema[name].default_value)

    def get(self, name: str) -> Any:
        """An argument that only some overloads have."""
        return self[name] if name in self._schema else None

    def is_out(self, name: str) -> bool:
        return self._schema[name].is_out

    @cached_property
    def _on_meta(self) -> tuple[list[Any], dict[str, Any]]:
        return substitute(self._args, self._kwargs, self.operands, concrete)

    def _writes_to(self, name: str) -> bool:
        # Batch norm updates its statistics, though its schema does not say so.
        if name in ("running_mean", "running_var") and "backward" not in self.op.name():
            return "no_training" not in self.op.name()
        alias = self._schema[name].alias_info
        return alias is not None and alias.is_write


def substitute(
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Iterable[torch.Tensor],
    other: Callable[[Any], Any] | None = None,
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with `tensors` in place of their own, and `other` applied to the rest."""
    remaining = iter(tensors)
    new_args = [_swap(arg, remaining, other) for arg in args]
    return new_args, {name: _swap(value, remaining, other) for name, value in kwargs.items()}


def _swap(value: Any, tensors: Iterator[torch.Tensor], other: Callable[[Any], Any] | None) -> Any:
    # Not a closure: one that calls itself is a cycle, which would keep the tensors alive.
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, list | tuple):
        return [_swap(item, tensors, other) for item in value]
    return other(value) if other else value


def flat_results(result: Any) -> list[Any]:
    if not isinstance(result, tuple | list):
        return [result]
    return [item for part in result for item in (part if isinstance(part, list) else [part])]
