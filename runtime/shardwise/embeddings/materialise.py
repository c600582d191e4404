"""Gives first values to the parts of a model that was built on the meta device."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn

from shardwise.embeddings.bags import EmbeddingBags
from shardwise.embeddings.bands import draw_band
from shardwise.embeddings.memory import empty_rows
from shardwise.embeddings.plan import Shard
from shardwise.embeddings.tables import Table

_MOST_ELEMENTS_A_DRAW = 1 << 20
_FEWEST_DRAWS = 64


def draw_seed() -> int:
    """A table's seed, from torch's global generator."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def draw_shard(
    table: Table, shard: Shard, seed: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The part `shard` of the random table that `seed` stands for.

    Rows are drawn in small bands, each with its own seed. So the whole table never exists, and
    its values do not depend on the plan or the number of ranks.
    """
    values = empty_rows(shard.shape, dtype, device)
    if not shard.size:
        return values
    height = max(1, min(table.rows // _FEWEST_DRAWS, _MOST_ELEMENTS_A_DRAW // table.dim))
    first, end = shard.rows.start, shard.rows.stop
    generator = torch.Generator()
    for top in range(first - first % height, end, height):
        generator.manual_seed(seed + top)
        band = draw_band(table, height, generator)
        start, stop = max(top, first), min(top + height, end)
        values[start - first : stop - first] = band[start - top : stop - top, shard.index[1]]
    return values


def real_processors(bags: EmbeddingBags) -> dict[str, nn.Module]:
    """Copies of the model's processors that hold values. Those that were one object still are."""
    copies = copy.deepcopy({feature: bags.processors[feature] for feature in bags.processors})
    originals = copy.deepcopy(bags._processors_before_meta)
    for feature, processor in copies.items():
        if _on_meta(processor):
            _fill(feature, processor, originals.get(feature))
    return copies


def _fill(feature: str, processor: nn.Module, original: nn.Module | None) -> None:
    """Give values to the tensors that are on the meta device. Any others were loaded, and stay."""
    tensors = _tensors(processor)
    loaded = copy.deepcopy({name: tensor for name, tensor in tensors.items() if not tensor.is_meta})
    values = {} if original is None or _on_meta(original) else _tensors(original)
    if values.keys() == tensors.keys():
        for name, tensor in tensors.items():
            # The meta copy knows of later changes, such as `double()` or freezing.
            values[name].data = values[name].data.to(tensor.dtype)
            values[name].requires_grad_(tensor.requires_grad)
    else:
        values = {}
        _reset(feature, processor)
    for name, tensor in (values | loaded).items():
        path, _, attribute = name.rpartition(".")
        setattr(processor.get_submodule(path), attribute, tensor)


def _reset(feature: str, processor: nn.Module) -> None:
    # Children first, as constructors run, so that a parent may overrule them.
    for module in reversed(list(processor.modules())):
        if not _on_meta(module, recurse=False):
            continue
        reset = getattr(module, "reset_parameters", None)
        if reset is None:
            raise ValueError(
                f"The processor of feature {feature!r} was built on the meta device, and its "
                f"{type(module).__name__} has no reset_parameters() to give it values. "
                "Add that method, or build the processor on the CPU."
            )
        module.to_empty(device="cpu", recurse=False)
        reset()


def _tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    options = ("", recurse, False)  # with tied tensors under each of their names
    return dict(chain(module.named_parameters(*options), module.named_buffers(*options)))


def _on_meta(module: nn.Module, recurse: bool = True) -> bool:
    return any(tensor.is_meta for tensor in _tensors(module, recurse).values())
