"""Keep `load_state_dict` from taking another rank's shard, which has the shape of this rank's.

`state_dict` notes on each plain shard which part of the whole it is. The note is an attribute of
the tensor, so it survives `torch.save`, deep copies and changes of key.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwise.state.layout import layout_of
from shardwise.tensor import ShardedTensor

_ATTRIBUTE = "_shardwise_part"

# The whole tensor's shape, and where the shard starts. Plain tuples, which `torch.load` allows.
Stamp = tuple[tuple[int, ...], tuple[int, ...]]


def stamp_shards(module: nn.Module) -> None:
    """Do this for the plain shards in `module`, and in the modules within it."""
    module.register_state_dict_post_hook(_stamp)
    module.register_load_state_dict_pre_hook(_check)


def _stamp(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for key, stamp in _stamps(module, prefix):
        if type(state.get(key)) is torch.Tensor:
            setattr(state[key], _ATTRIBUTE, stamp)


def _check(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    # This asks no other rank, as ranks may load their own files one after another.
    for key, stamp in _stamps(module, prefix):
        theirs = getattr(state.get(key), _ATTRIBUTE, stamp)
        if theirs != stamp:
            raise ValueError(
                f"{key} is another rank's shard: it starts at {list(theirs[1])} of "
                f"{list(theirs[0])}, and this rank's at {list(stamp[1])} of {list(stamp[0])}. "
                "state_dict() holds one rank's shards. Use shardwise.save and load; or pass mesh= "
                "to shard_module, and its values know that they are shards."
            )


def _stamps(module: nn.Module, prefix: str) -> Iterator[tuple[str, Stamp]]:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        layout = layout_of(parameter)
        if layout is None or isinstance(parameter, ShardedTensor):
            continue
        if layout.cut_dims and not layout.summoned and layout.box is not None:
            yield prefix + name, (layout.shape, layout.box.offsets)
