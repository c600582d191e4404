"""Refuses buffers that overlap within one call or batch, where NCCL's result is left to timing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rankwise.nccl.routes import Array, Channel, Parts, Route

__tracebackhide__ = True

_Span = tuple[int, int]  # addresses


class _Use(NamedTuple):
    """Bytes that a call reads or writes."""

    span: _Span
    array: Array
    writes: bool
    route: Route


def check(routes: Sequence[Route], rank: int) -> None:
    """`routes` start together. What one writes, nothing else may use, except in place."""
    routes = [route for route in routes if not route.is_staged]
    tensors = [tensor for route in routes for tensor in (*route.reads, *route.writes)]
    if len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors):
        return
    open_uses: list[_Use] = []
    for use in sorted(_uses(routes, rank), key=lambda use: use.span):
        open_uses = [each for each in open_uses if each.span[1] > use.span[0]]
        for other in open_uses:
            conflicts = (use.writes or other.writes) and not _are_dummies(use, other)
            if conflicts and np.shares_memory(use.array, other.array):
                raise _refusal(other.route, use.route, rank)
        open_uses.append(use)


def _are_dummies(*uses: _Use) -> bool:
    """Torch's pipelines connect by receiving twice into one number, which they never read."""
    return all(use.route.takes_on is Channel.MESSAGE and use.array.size == 1 for use in uses)


def _uses(routes: Sequence[Route], rank: int) -> Iterator[_Use]:
    """What a rank gives to itself may be where it is to go. That counts as the write alone."""
    received = {
        _span(array)
        for route in routes
        if route.takes_on is Channel.MESSAGE
        for array in route.takes.get(rank, ())
    }
    for route in routes:
        takes = {rank: route.takes[rank]} if route.reduction else route.takes
        for array in _arrays(takes):
            yield _Use(_span(array), array, True, route)
        is_send = route.gives_on is Channel.MESSAGE
        arriving = received if is_send else set(map(_span, route.takes.get(rank, ())))
        in_place = arriving.intersection(map(_span, route.gives.get(rank, ())))
        for span, array in {_span(array): array for array in _arrays(route.gives)}.items():
            if span not in in_place:
                yield _Use(span, array, False, route)


def _arrays(parts: Parts) -> Iterator[Array]:
    return (array for arrays in parts.values() for array in arrays if array.size)


def _span(array: Array) -> _Span:
    begin: int = array.ctypes.data
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    return begin, begin + last + array.itemsize


def _refusal(first: Route, second: Route, rank: int) -> ValueError:
    if first is not second:
        return ValueError(
            "Two calls of one batch share memory that one of them writes, and NCCL runs them at "
            "once. Give each receive, and each output, a tensor of its own."
        )
    return ValueError(
        f"{first.terms.split()[0]}: an output shares memory with another tensor of the call, so "
        "NCCL may overwrite values before it has sent them. It works in place only on the part "
        f"that stays on this rank, part {rank}. Pass a tensor of its own for each output."
    )
