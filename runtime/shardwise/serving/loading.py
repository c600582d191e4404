"""Loads a state dict wholly or not at all, since a model that is half loaded goes on serving."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


class LoadsWhole(nn.Module):
    """Torch copies what fits and then raises for the rest. So try first on an empty copy."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if isinstance(state_dict, Mapping):  # else torch says what is wrong
            nn.Module.load_state_dict(_on_meta(self), _copied(state_dict), strict, assign=True)
            if not assign:
                _check_values(self, state_dict)
        return super().load_state_dict(state_dict, strict, assign)


def _on_meta(module: nn.Module) -> nn.Module:
    stand_ins: dict[int, Any] = {}
    for buffer in module.buffers():
        stand_ins[id(buffer)] = torch.empty_like(buffer, device="meta")
    for parameter in module.parameters():
        empty = torch.empty_like(parameter, device="meta")
        stand_ins[id(parameter)] = nn.Parameter(empty, requires_grad=False)
    return copy.deepcopy(module, stand_ins)


def _copied(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A load with `assign` freezes parameters in the state, and marks its metadata for good."""
    copied: Any = OrderedDict()
    for key, value in state.items():
        copied[key] = value.detach() if isinstance(value, torch.Tensor) else value
    copied._metadata = copy.deepcopy(getattr(state, "_metadata", None))
    return copied  # type: ignore[no-any-return]


def _check_values(module: nn.Module, state: Mapping[str, Any]) -> None:
    for key, own in module.state_dict().items():
        given = state.get(key)
        if isinstance(given, torch.Tensor) and given.is_meta and not own.is_meta:
            raise RuntimeError(
                f"{key!r} is on the meta device in the state, so it has no values to copy. "
                "Pass the state of a model that has them."
            )
