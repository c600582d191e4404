"""Reads this rank's part of a tensor, of any kind and on any device, without communicating."""

import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rankwise.numerics import internals


class Unreadable(Exception):
    """A tensor whose values cannot be compared. The message says what it is."""


@dataclass(frozen=True)
class Declared:
    """Where a DTensor or ShardedTensor says that this rank's part lies in the whole."""

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    mesh: str
    replica: tuple[int, ...]  # the rank's coordinates along the mesh's replicated dimensions
    part: tuple[int, ...]  # and along the others
    partial: bool
    weight: float  # of this part in the sum: 1, unless the pending reduction is a mean


def leaves(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """What tuples, lists, mappings and dataclasses hold, under paths such as `[0].logits`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            plain = isinstance(key, str) and key.replace(".", "_").isidentifier()
            yield from leaves(item, f"{path}.{key}" if plain else f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name, None), f"{path}.{field.name}")
    else:
        yield path, value


def tensors_in(value: object) -> list[tuple[str, torch.Tensor]]:
    return [(path, leaf) for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def is_distributed(tensor: object) -> bool:
    return hasattr(tensor, "placements") and hasattr(tensor, "to_local")


def read(
    tensor: torch.Tensor, *, copy: bool = True, meshes: internals.Meshes | None = None
) -> tuple[torch.Tensor, Declared | None]:
    """This rank's values as a plain, contiguous CPU tensor, and where they are said to lie."""
    if internals.is_transformed(tensor):
        raise Unreadable("a tensor inside a torch.func transform")
    declared = None
    with torch.no_grad(), internals.outside_dispatch_modes():
        if is_distributed(tensor):
            tensor, declared = _local_part(tensor, meshes or internals.Meshes())
        if tensor.is_meta:
            raise Unreadable("a meta tensor")
        if tensor.is_nested:
            raise Unreadable("a nested tensor")
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        values = tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)
        if type(values) is not torch.Tensor:
            if type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise Unreadable(f"a {type(values).__name__}")
            values = values.as_subclass(torch.Tensor)
        return values.resolve_conj().resolve_neg().contiguous(), declared


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    # A tensor of one element counts as contiguous whatever its stride, which `view` refuses.
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def checksum(values: torch.Tensor) -> int:
    return zlib.crc32(as_bytes(values).numpy().data)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _local_part(tensor: Any, meshes: internals.Meshes) -> tuple[torch.Tensor, Declared | None]:
    found = meshes.of(tensor)
    local: torch.Tensor = tensor.to_local()
    if found is None:
        return local.new_empty(0), None
    mesh, sizes, coordinate = found
    replica, part, cuts, strided_cuts = [], [], [], []
    partial, weight = False, 1.0
    for placement, size, position in zip(tensor.placements, sizes, coordinate, strict=True):
        kind = type(placement).__name__
        if kind == "Replicate":
            replica.append(position)
            continue
        part.append(position)
        reduction = getattr(placement, "reduce_op", "sum")
        if kind == "Partial" and reduction in ("sum", "avg"):
            partial = True
            weight /= size if reduction == "avg" else 1
        elif kind == "Shard":
            cuts.append((placement.dim, size, position))
        elif hasattr(placement, "split_factor"):
            strided_cuts.append((placement, size, position))
        else:
            raise Unreadable(f"a tensor placed as {placement!r}")

    # FSDP2 marks its cut as strided when it divides what tensor parallelism has already cut.
    for placement, size, position in strided_cuts:
        earlier = math.prod(parts for dim, parts, _ in cuts if dim == placement.dim)
        if earlier != placement.split_factor:
            return local, None
        cuts.append((placement.dim, size, position))

    starts, lengths = [0] * tensor.dim(), list(tensor.shape)
    for dim, size, position in cuts:
        most = -(-lengths[dim] // size)
        start = min(most * position, lengths[dim])
        starts[dim] += start
        lengths[dim] = min(most, lengths[dim] - start)
    if tuple(lengths) != local.shape and (local.numel() or math.prod(lengths)):
        return local, None  # not cut as torch.chunk cuts, so its place is left to be inferred
    declared = Declared(
        tuple(tensor.shape), tuple(starts), mesh, tuple(replica), tuple(part), partial, weight
    )
    return local, declared
