"""Finds masks such as -1e9 in an output. In its norm, they would hide any error in the rest."""

import math
from collections.abc import Iterable

import torch

from rankwise.numerics.distance import finite

LEAST = 9e3  # the smallest usual mask is -1e4, which bfloat16 rounds to -9984
_GAP = 100  # how many times larger than all the rest a mask is


def threshold(values: torch.Tensor) -> float:
    """A size between the masks and the other elements. It is infinite if there are no masks."""
    sizes = finite(values).abs()
    if not bool((sizes >= LEAST).any()):
        return math.inf
    sizes = sizes[sizes > 0].unique()
    below, above = sizes[:-1], sizes[1:]
    masks = above[(above >= LEAST) & (above >= _GAP * below)]
    return float(masks[0]) / 10 if len(masks) else math.inf


def values_in(tensors: Iterable[torch.Tensor], threshold: float) -> set[float]:
    return {value for each in tensors for value in each[each.abs() > threshold].unique().tolist()}


def without(values: torch.Tensor, threshold: float) -> torch.Tensor:
    """With zeros in place of the masks."""
    return values.masked_fill(values.abs() > threshold, 0)
