"""Modules that give each id a weight."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from shardwise.embeddings.pooling import Bags
from shardwise.embeddings.tables import positive_int


class PositionWeights(nn.Module):
    """Learns a weight for each position in a bag. Positions past the last use the last."""

    # Saved graphs hold instances, which pickle finds again by this path and rebuilds from their
    # attributes. So it is the public path, and `forward` may rely on no attribute but `weight`.
    __module__ = "shardwise"

    def __init__(self, max_length: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(positive_int("max_length", max_length)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.weight.index_select(0, positions.clamp(max=len(self.weight) - 1))

    def extra_repr(self) -> str:
        return f"max_length={len(self.weight)}"


def reweigh(bags: Bags, feature: str, factors: object, dtype: torch.dtype) -> Bags:
    """Multiply the weights of `bags` by what the feature's processor returned."""
    weights = checked_factors(bags, feature, factors).to(dtype)
    return replace(bags, weights=weights if bags.weights is None else bags.weights * weights)


def checked_factors(bags: Bags, feature: str, factors: object) -> Tensor:
    """What the feature's processor returned for `bags`, if that is one weight an id."""
    if not isinstance(factors, Tensor) or factors.shape != bags.ids.shape:
        got = f"shape {list(factors.shape)}" if isinstance(factors, Tensor) else repr(factors)
        raise ValueError(
            f"The processor of feature {feature!r} returned {got} for {len(bags.ids)} ids. "
            f"Return one weight an id, as a tensor of shape [{len(bags.ids)}]."
        )
    if factors.is_meta:  # `embedding_bag` would take them, and return uninitialised memory
        raise RuntimeError(
            f"The processor of feature {feature!r} is on the meta device, so it gives no weights. "
            "Give it values with load_state_dict(state, assign=True), and make any of its tensors "
            "that the state lacks on a real device."
        )
    return factors


def unsaved_buffers(processors: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """The buffers that are not persistent, each with the module that has it and its name there."""
    saved = processors.state_dict(keep_vars=True)
    return [
        (module, name, buffer)
        for path, module in processors.named_modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if f"{path}.{name}".removeprefix(".") not in saved
    ]
