"""A batch of bags of ids, and the checks that it passes before anything is looked up."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardwise.embeddings.pooling import Bags


@dataclass(frozen=True, eq=False)
class JaggedBatch:
    """For each key and sample, a bag of ids.

    `lengths` gives the size of every sample's bag for the first key, then for the next. `values`
    holds the ids in that order, and `weights`, if given, a factor for each.

    A batch is checked by the model that it is passed to, not here: a rank that raised while
    building its batch would leave the others waiting for it.
    """

    keys: Sequence[str]
    values: Tensor
    lengths: Tensor
    weights: Tensor | None = None

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "JaggedBatch":
        """This batch with its tensors on `device`. Their dtypes stay, and so does the gradient."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(
                f"JaggedBatch.to got {device!r}. Pass a device: ids must keep their dtype, and "
                "weights are cast to their table's."
            )
        moved: dict[str, Any] = {}
        for name in ("values", "lengths", "weights"):
            given = getattr(self, name)
            if isinstance(given, Tensor):  # anything else is for the model to convert or refuse
                moved[name] = given.to(device, non_blocking=non_blocking)
        return replace(self, **moved)


def split_by_feature(batch: JaggedBatch, rows: Mapping[str, int]) -> dict[str, Bags]:
    """Check `batch` against the number of rows that each feature may address, and take it apart."""
    if not isinstance(batch, JaggedBatch):
        raise TypeError(
            f"The batch is a {type(batch).__name__}. Pass a JaggedBatch(keys, values, lengths)."
        )
    keys = _checked_keys(batch.keys, rows)
    values = integers("values", batch.values)
    lengths = _lengths_by_key(keys, integers("lengths", batch.lengths), values.numel())
    counts = _counts(keys, lengths, values.numel())
    lengths = lengths.to(values.device)
    weights = _weights_by_key(batch.weights, counts, values.device)
    features = {}
    for index, (key, ids) in enumerate(zip(keys, values.split_with_sizes(counts), strict=True)):
        check_range(f"Feature {key!r}", ids, rows[key])
        features[key] = Bags(ids, lengths[index], weights[index])
    return features


def integers(what: str, given: object) -> Tensor:
    """`given` as a vector of int64."""
    vector = _vector(what, given)
    # `torch.tensor([])` is float32, and is how most people write "no ids".
    if vector.dtype not in (torch.int32, torch.int64) and len(vector):
        raise TypeError(f"{what} has dtype {vector.dtype}. Pass int32 or int64.")
    return vector.long()


def check_range(owner: str, ids: Tensor, rows: int) -> None:
    if not ids.numel():
        return
    low, high = map(int, ids.aminmax())
    if low < 0 or high >= rows:
        raise ValueError(
            f"{owner} got id {low if low < 0 else high}, but the table has {rows} rows. "
            f"Pass ids from 0 to {rows - 1}."
        )


def _vector(what: str, given: object) -> Tensor:
    if isinstance(given, list | tuple) and all(isinstance(item, int | float) for item in given):
        given = torch.tensor(given)
    if not isinstance(given, Tensor):
        raise TypeError(f"{what} is a {type(given).__name__}. Pass a tensor with one dimension.")
    if given.dim() != 1:
        raise ValueError(f"{what} has shape {list(given.shape)}. Pass one dimension.")
    if given.is_meta:
        raise ValueError(f"{what} is on the meta device, so it holds no data. Pass a real tensor.")
    return given


def _checked_keys(keys: Sequence[str], features: Mapping[str, int]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError(f"keys is the string {keys!r}. Pass a list, such as [{keys!r}].")
    if isinstance(keys, set | frozenset) or not isinstance(keys, Iterable):
        raise TypeError(
            f"keys is a {type(keys).__name__}. Pass a list of the features in the order of lengths."
        )
    keys = list(keys)
    if len(keys) == len(features) and set(keys) == features.keys():
        return keys
    fix = f"Give each of {list(features)} once, with lengths of 0 where there are no ids."
    for key in keys:
        if key not in features:
            raise ValueError(f"The batch has the key {key!r}, which no table lists. {fix}")
        if keys.count(key) > 1:
            raise ValueError(f"The batch has the key {key!r} {keys.count(key)} times. {fix}")
    missing = [feature for feature in features if feature not in keys]
    raise ValueError(f"The batch lacks the keys {missing}. {fix}")


def _lengths_by_key(keys: list[str], lengths: Tensor, total: int) -> Tensor:
    samples, extra = divmod(lengths.numel(), len(keys))
    if extra:
        raise ValueError(
            f"lengths has {len(lengths)} entries, which the {len(keys)} keys {keys} cannot share "
            "equally. Give every key a length for every sample."
        )
    if samples:
        # The upper bound also keeps the sums from overflowing.
        low, high = map(int, lengths.aminmax())
        if low < 0 or high > total:
            place = int(lengths.argmin() if low < 0 else lengths.argmax())
            key, sample = divmod(place, samples)
            raise ValueError(
                f"Feature {keys[key]!r} has length {int(lengths[place])} for sample {sample}, and "
                f"values holds {total} ids. Pass lengths from 0 up that add up to {total}."
            )
    return lengths.reshape(len(keys), samples)


def _counts(keys: list[str], lengths: Tensor, total: int) -> list[int]:
    counts: list[int] = lengths.sum(1).tolist()
    if sum(counts) != total:
        ends = zip(keys, accumulate(counts), strict=True)
        short = next((key for key, end in ends if end > total), None)
        where = f"are left after feature {keys[-1]!r}" if short is None else f"run out in {short!r}"
        raise ValueError(
            f"lengths add up to {sum(counts)}, as {dict(zip(keys, counts, strict=True))}, but "
            f"values holds {total} ids, which {where}. Make the two agree."
        )
    return counts


def _weights_by_key(
    weights: Tensor | None, counts: list[int], device: torch.device
) -> Sequence[Tensor | None]:
    if weights is None:
        return [None] * len(counts)
    weights = _vector("weights", weights)
    if len(weights) != sum(counts):
        raise ValueError(
            f"weights has {len(weights)} entries, but values holds {sum(counts)} ids. "
            "Pass one weight an id, or None."
        )
    if weights.is_complex():
        raise TypeError(f"weights has dtype {weights.dtype}. Pass real numbers.")
    return list(weights.to(device).split(counts))
