"""Runs an operator for the device by running the CPU's kernel on the same memory."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.devices.sim import internals, randomness, storage
from rankwise.devices.sim.internals import Operator

# The arguments that CUDA, too, accepts from the CPU, by operator.
_MAY_BE_ON_HOST = {
    "aten::index": "indices",
    "aten::index_put_": "indices",
    "aten::_index_put_impl_": "indices",
    "aten::_ctc_loss": "targets",
    "aten::_ctc_loss_backward": "targets",
}


@dataclass(frozen=True)
class _Schema:
    """What running an operator needs from its schema, which is slow to read."""

    names: tuple[str, ...]
    written: frozenset[str]
    may_be_on_host: str | None
    needs_tensors: frozenset[str]
    is_random: bool


@functools.cache
def _read_schema(op: Operator) -> _Schema:
    schema = internals.schema(op)
    arguments = schema.arguments
    tensors = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
    writes_all = op.namespace == "c10d"  # Its schemas do not say which arguments are outputs.
    return _Schema(
        names=tuple(argument.name for argument in arguments),
        written=frozenset(
            argument.name for argument in arguments if argument.is_write or writes_all
        ),
        may_be_on_host=_MAY_BE_ON_HOST.get(schema.name),
        needs_tensors=frozenset(() if internals.takes_numbers_as_tensors(op) else tensors),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
    )


class HostCall:
    """One call's tensors, on their way to the host and back.

    A class, because recursive closures form cycles, which would delay the count of freed bytes.
    """

    def __init__(self, op: Operator) -> None:
        self._op = op
        self._schema = _read_schema(op)
        self._originals: dict[int, torch.Tensor] = {}
        self._written: list[tuple[torch.Tensor, torch.Tensor]] = []

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with a host view in place of each tensor on the device."""
        names = self._schema.names
        positional = [self._to_host(name, value) for name, value in zip(names, args, strict=False)]
        for position, value in enumerate(positional):
            # A number that C++ wrapped in a tensor reaches a Python kernel unwrapped.
            is_number = isinstance(value, int | float | complex)
            if is_number and names[position] in self._schema.needs_tensors:
                positional[position] = _as_tensor(value, positional)
        return positional, {name: self._to_host(name, value) for name, value in kwargs.items()}

    def result(self, value: Any) -> Any:
        """The kernel's result, with its tensors on the device."""
        for tensor, view in self._written:
            storage.update_from_host(tensor, view)
        return self._to_device(value)

    def _to_host(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                self._check_host_tensor(name, value)
                return value
            view = storage.to_host(value)
            self._originals[id(view)] = value
            if name in self._schema.written:
                self._written.append((value, view))
            return view
        if isinstance(value, list | tuple):
            return [self._to_host(name, item) for item in value]
        return storage.HOST if isinstance(value, torch.device) else value

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            original = self._originals.get(id(value))
            return storage.to_device(value) if original is None else original
        if isinstance(value, list | tuple):
            return type(value)([self._to_device(item) for item in value])
        return value

    def _check_host_tensor(self, name: str, tensor: torch.Tensor) -> None:
        is_scalar_input = tensor.dim() == 0 and name not in self._schema.written
        if not is_scalar_input and name != self._schema.may_be_on_host:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"sim:0 and cpu! Argument {name!r} of {self._op} is on the cpu: move it with .to()."
            )


def run(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """The device's kernel for any operator that the CPU has one for."""
    with internals.without_torch_function(), internals.without_cpu_autocast():
        call = HostCall(op)
        positional, named = call.arguments(args, kwargs)
        if _read_schema(op).is_random:
            with randomness.drawing_for_device():
                return call.result(op(*positional, **named))
        return call.result(op(*positional, **named))


def _as_tensor(number: Any, arguments: list[Any]) -> torch.Tensor:
    """A tensor that promotes with the other operand as the number would."""
    other = next(value for value in arguments if isinstance(value, torch.Tensor))
    return torch.scalar_tensor(number, dtype=torch.result_type(other, number), device=storage.HOST)
