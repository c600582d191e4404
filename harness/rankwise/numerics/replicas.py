"""`assert_replicated`: whether every rank holds the same value."""

import enum
import numbers
from collections.abc import Iterator, Sequence, Set, ValuesView
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from rankwise.numerics import internals, names
from rankwise.numerics.distance import as_real, distance, magnitude
from rankwise.numerics.exchange import Exchange, Form
from rankwise.numerics.values import Unreadable, checksum, dtype_name, leaves, read
from rankwise.verdict.text import fold, labelled_rows, name_ranks, paragraphs, table

_PLAIN = (numbers.Number, np.generic, str, bytes, enum.Enum, range, torch.dtype, type(None))


@dataclass(frozen=True)
class Summary:
    """Enough of one rank's leaf to tell whether another's equals it."""

    text: str  # a plain value itself, or a tensor's dtype and shape
    checksum: int = 0
    form: Form | None = None  # of a tensor
    part: tuple[object, ...] = ()  # of a distributed tensor: only equal parts are replicas
    whole: str = ""  # its dtype and shape, which every rank must agree on


def assert_replicated(value: object, group: dist.ProcessGroup | None = None) -> None:
    """Raise `AssertionError`, on every rank of `group`, unless they all hold exactly `value`.

    `value` is a tensor, module, optimiser or number, or a container of them. Every rank of the
    group must make this call.
    """
    __tracebackhide__ = True
    held = dict(_flatten(value, ""))
    devices = [leaf.device for leaf in held.values() if isinstance(leaf, torch.Tensor)]
    near = next((device for device in devices if device.type != "cpu"), None)
    exchange = Exchange("rankwise.assert_replicated", group, near)
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    with internals.plain_cpu_arithmetic():
        everyone = exchange.share({key: summarise(key, leaf) for key, leaf in held.items()})
        found = first_difference(everyone)
        if found is None:
            return
        key, variants = found
        rows = _describe(exchange, held.get(key), key, everyone, variants)
    minority = [ranks[index] for variant in variants[1:] for index in variant]
    groups = {
        (row,): [ranks[i] for i in variant] for row, variant in zip(rows, variants, strict=True)
    }
    raise AssertionError(
        paragraphs(
            f"{_subject(key)} is not replicated: it differs on {name_ranks(minority)}",
            "\n".join(table(labelled_rows(groups))),
        )
    )


def summarise(key: str, leaf: object) -> Summary:
    if not isinstance(leaf, torch.Tensor):
        return Summary(repr(leaf))
    try:
        values, declared = read(leaf, copy=False)
    except Unreadable as error:
        raise TypeError(
            f"rankwise.assert_replicated cannot read {_subject(key)}, "
            f"which is {error}. Pass a container of the other values."
        ) from None
    if values.is_floating_point() and values.itemsize > 1:
        values = values + 0.0  # minus zero equals zero, in other bytes
    text = f"{dtype_name(values.dtype)}{list(values.shape)}"
    form = tuple(values.shape), values.dtype
    if not hasattr(leaf, "placements"):
        return Summary(text, checksum(values), form)
    part = (declared.part, declared.starts) if declared else (dist.get_rank(),)
    whole = f"{dtype_name(values.dtype)}{list(leaf.shape)} as {list(leaf.placements)}"
    return Summary(text, checksum(values), form, part, whole)


def first_difference(everyone: Sequence[dict[str, Summary]]) -> tuple[str, list[list[int]]] | None:
    """The first key that differs, and the ranks that agree on it in groups, the largest first."""
    for key in dict.fromkeys(key for summaries in everyone for key in summaries):
        held = [(rank, summaries.get(key)) for rank, summaries in enumerate(everyone)]
        sets = [fold((rank, summary and summary.whole) for rank, summary in held)]
        for ranks in fold((rank, summary and summary.part) for rank, summary in held).values():
            sets.append(fold(held[rank] for rank in ranks))
        for variants in sets:
            if len(variants) > 1:
                return key, sorted(variants.values(), key=len, reverse=True)
    return None


def how_far(values: torch.Tensor, usual: torch.Tensor) -> str:
    ours, theirs = as_real(values, double=True), as_real(usual, double=True)
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    count = int(differs.sum())
    if not count:
        return "differs in its lowest bits"
    largest = float((ours - theirs)[differs].abs().max())
    text = f"{count} of {differs.numel()} elements differ, by at most {largest:.3g}"
    norm = magnitude(theirs)
    return f"{text} (relative error {distance(ours, theirs) / norm:.2g})" if norm else text


def _subject(key: str) -> str:
    return key.removeprefix(".") or "the value"


def _describe(
    exchange: Exchange,
    leaf: Any,
    key: str,
    everyone: Sequence[dict[str, Summary]],
    variants: Sequence[Sequence[int]],
) -> list[str]:
    """A line for each variant. Each rank measures its own tensor against the usual one."""
    source = variants[0][0]
    usual, mine = everyone[source].get(key), everyone[exchange.rank].get(key)
    line = "has no such key" if mine is None else mine.whole or mine.text
    if usual is not None and usual.form is not None:
        outgoing = [read(leaf)[0]] if exchange.rank == source else []
        incoming = [[usual.form] if rank == source else [] for rank in range(exchange.size)]
        (theirs,) = exchange.swap([outgoing] * exchange.size, incoming)[source]
        if mine is not None and (mine.form, mine.whole) == (usual.form, usual.whole):
            values, _ = read(leaf)
            if values.numel() == 1:
                line += f" {values.item()!r}"
            if mine != usual:
                line += f": {how_far(values, theirs)}"
    elif usual is not None and mine is not None and mine != usual:
        try:
            line += f", which differs by {float(mine.text) - float(usual.text):.3g}"
        except ValueError:
            line = mine.text  # not a number
    lines = exchange.share(line)
    return [lines[variant[0]] for variant in variants]


def _flatten(value: object, path: str) -> Iterator[tuple[str, Any]]:
    for key, leaf in leaves(value, path):
        if isinstance(leaf, nn.Module):
            yield from _module_state(leaf, key)
        elif isinstance(leaf, torch.optim.Optimizer):
            yield from _flatten(_optimizer_state(leaf), key)
        elif isinstance(leaf, Set):
            yield key, sorted(map(repr, leaf))
        elif isinstance(leaf, Iterator | ValuesView | Sequence) and not isinstance(leaf, _PLAIN):
            yield from _flatten(list(leaf), key)
        elif isinstance(leaf, np.ndarray):
            yield key, torch.from_numpy(leaf.copy())
        elif isinstance(leaf, np.generic):
            yield key, leaf.item()
        elif isinstance(leaf, (torch.Tensor, *_PLAIN)):
            yield key, leaf
        else:
            raise TypeError(
                f"rankwise.assert_replicated cannot compare {_subject(key)}, "
                f"which is a {type(leaf).__name__}. Pass a tensor, module, optimiser or number, "
                "or a container of them, such as its state_dict()."
            )


def _module_state(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Not `state_dict`, which may communicate."""
    for name, owner in names.named_modules(module):
        state = [*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)]
        for attribute, tensor in state:
            yield f"{path}.{names.join(name, attribute)}", tensor


def _optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """As `state_dict` lays it out. That method, too, may communicate."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return {
        "param_groups": [
            {**group, "params": len(group["params"])} for group in optimizer.param_groups
        ],
        "state": [optimizer.state.get(parameter, {}) for parameter in parameters],
    }
