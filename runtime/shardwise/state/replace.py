"""The last step of every load: replace the state on all ranks, or on none."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise import comm
from shardwise.tensor import pieces


def replace_state(
    module: nn.Module,
    entries: dict[str, Any],
    values: Mapping[str, Any],
    team: comm.Team,
    optimizer: Optimizer | None = None,
    optimizer_state: dict[str, Any] | None = None,
) -> None:
    """Load `values` for some or all of the module's `entries`.

    They have been checked, but a module's or optimiser's own code may still refuse them half way.
    """
    # A copy of the state dict keeps the versions that torch has noted on it.
    state = copy.copy(entries)
    for key in entries.keys() - values.keys():
        del state[key]
    state.update(values)
    # The undoing encloses the vote, so that another rank's failure sets it off too.
    with contextlib.ExitStack() as undo, team.all_or_none():
        if optimizer is not None and optimizer_state is not None:
            undo.enter_context(_optimizer_restored_on_error(optimizer))
            _load_optimizer(optimizer, optimizer_state)
        for inner in module.modules():
            undo.enter_context(_restored_on_error(inner))
        module.load_state_dict(state, strict=len(state) == len(entries))


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    try:
        optimizer.load_state_dict(state)
    except KeyError as error:
        raise ValueError(
            f"The state does not fit the optimiser: {error} is missing. Nothing was loaded. "
            "Use an optimiser of the same class and options as the saved one."
        ) from error


@contextlib.contextmanager
def _optimizer_restored_on_error(optimizer: Optimizer) -> Iterator[None]:
    # `load_state_dict` gives the optimiser new containers, and leaves the old ones as they were.
    before = dict(vars(optimizer))
    try:
        yield
    except BaseException:
        vars(optimizer).update(before)
        raise


@contextlib.contextmanager
def _restored_on_error(module: nn.Module) -> Iterator[None]:
    """Covers the module's own tensors and extra state, and not those of its children."""
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(recurse=False))
    tensors.update(module.named_buffers(recurse=False))
    copies = {
        name: pieces.piece_of(tensor).detach().to("cpu", copy=True)
        for name, tensor in tensors.items()
        if not tensor.is_meta
    }
    has_extra = type(module).get_extra_state is not nn.Module.get_extra_state
    extra = copy.deepcopy(module.get_extra_state()) if has_extra else None
    try:
        yield
    except BaseException:
        if has_extra:
            # A module that refuses every state has taken none, and the first error is the cause.
            with contextlib.suppress(Exception):
                module.set_extra_state(extra)
        for name, values in copies.items():
            if getattr(module, name, None) is not tensors[name]:
                setattr(module, name, tensors[name])
            _put_back(tensors[name], values)
        raise


@torch.no_grad()
def _put_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    piece = pieces.piece_of(tensor)
    if piece.shape != values.shape:  # some modules resize a buffer to fit what they load
        tensor.data = values.to(tensor.device)
    elif 0 not in piece.stride():  # an expanded tensor takes no write, so it has had none
        piece.copy_(values)
