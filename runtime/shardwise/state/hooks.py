"""Keep a module's own `state_dict` and `load_state_dict` from passing shards off as wholes.

Another rank's plain shard has the shape of this rank's. So `state_dict` stamps each with the part
of the whole that it is, in an attribute, which survives `torch.save` and changes of key.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwise.state.layout import layout_of
from shardwise.tensor import ShardedTensor

_ATTRIBUTE = "_shardwise_part"

# The whole tensor's shape, and where the shard starts. Plain tuples, which `torch.load` allows.
Stamp = tuple[tuple[int, ...], tuple[int, ...]]


def watch_state_dict(module: nn.Module) -> None:
    """Cover the shards in `module`, and in the modules within it."""
    module.register_state_dict_post_hook(_refuse_save_pretrained)
    module.register_state_dict_post_hook(_stamp)
    module.register_load_state_dict_pre_hook(_check)


def _refuse_save_pretrained(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: object
) -> None:
    """Hugging Face's models write the first rank's state dict, whatever it holds."""
    model = _model_in_save_pretrained()
    if model is None:
        return
    # A model of PEFT's writes only its adapters.
    adapters = getattr(model, "peft_config", None)
    for name, parameter in module.named_parameters():
        layout = layout_of(parameter)
        if layout is None or (adapters and not set(adapters) & set(name.split("."))):
            continue
        if isinstance(parameter, ShardedTensor) or (layout.cut_dims and not layout.summoned):
            raise RuntimeError(
                f"save_pretrained would write one rank's shard of {prefix}{name}. Call it inside "
                "summon_full_params, or pass it state_dict=shardwise.full_state_dict(model)."
            )


def _model_in_save_pretrained() -> nn.Module | None:
    """The module whose `save_pretrained` asks for a state dict, unless it asks through us."""
    frame = inspect.currentframe()
    while frame is not None:
        source = frame.f_globals.get("__name__", "")
        if source != __name__ and source.startswith("shardwise."):
            return None
        if frame.f_code.co_name == "save_pretrained":
            model = frame.f_locals.get("self")
            if isinstance(model, nn.Module):
                return model
        frame = frame.f_back
    return None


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
