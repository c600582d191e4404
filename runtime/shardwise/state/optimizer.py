"""An optimiser's part of a checkpoint, keyed by parameter name and not by position."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise.state.convert import from_piece, to_piece
from shardwise.state.entries import checked_together, full_shape, misfit
from shardwise.state.layout import layout_of

# For one parameter: the dtype of each state that has a value for each element, and the other state.
Summary = tuple[dict[str, torch.dtype], dict[str, Any]]


def save(
    module: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup | None
) -> dict[str, Any]:
    """Has the same keys before the first step as after it, so a fresh optimiser can be loaded."""
    mine: dict[str, tuple[bool, Summary]] = {}
    expected: dict[str, dict[str, torch.dtype]] = {}
    with checked_together(group):
        groups = _named_groups(module, optimizer)
        for settings, parameters in zip(optimizer.param_groups, groups, strict=True):
            probe = functools.cache(functools.partial(_probe, optimizer, settings))
            for name, parameter in parameters.items():
                if state := optimizer.state.get(parameter):
                    mine[name] = parameter.numel() > 0, _summarise(name, parameter, state, probe)
                else:
                    expected[name] = probe(parameter.dtype, parameter.device)
    summaries = _merge(mine, group)

    tensors: dict[str, dict[str, torch.Tensor]] = {}
    for name, parameter in (item for parameters in groups for item in parameters.items()):
        state = optimizer.state.get(parameter, {})
        tensors[name] = {}
        for key, dtype in (summaries[name][0] if name in summaries else expected[name]).items():
            values = state.get(key)
            if values is None and name in summaries:  # only other ranks' shards have stepped
                values = torch.zeros_like(parameter)
            tensors[name][key] = to_piece(values, parameter, dtype, group)
    # Tuples are stored as one value each, so what is in them may differ from save to load.
    return {
        "state": tensors,
        "stepped": tuple((name, tuple(dtypes), rest) for name, (dtypes, rest) in summaries.items()),
        "param_groups": tuple(
            {key: _copy(value) for key, value in settings.items() if key != "params"}
            | {"params": tuple(parameters)}
            for settings, parameters in zip(optimizer.param_groups, groups, strict=True)
        ),
    }


def prepare(module: nn.Module, optimizer: Optimizer, saved: object) -> dict[str, Any]:
    """Check what `save` made against the optimiser, and give the argument of `load_state_dict`."""
    if not (isinstance(saved, Mapping) and {"state", "stepped", "param_groups"} <= saved.keys()):
        raise ValueError(
            "The state holds no optimiser. Pass the optimiser to sharded_state_dict too, "
            "or leave it out here."
        )
    groups = _named_groups(module, optimizer)
    ours, theirs = map(sorted, groups), (sorted(g["params"]) for g in saved["param_groups"])
    if list(ours) != list(theirs):
        raise ValueError(
            "The optimiser's parameter groups differ from the saved ones. Nothing was loaded. "
            "Give it the same parameters, in the same groups."
        )
    parameters = {name: parameter for group in groups for name, parameter in group.items()}
    index = {name: position for position, name in enumerate(parameters)}
    states = {}
    for name, keys, rest in saved["stepped"]:
        states[index[name]] = state = copy.deepcopy(rest)
        for key in keys:
            label, value = f"{key} of {name}", saved["state"].get(name, {}).get(key)
            faults = misfit(label, value, full_shape(parameters[name]))
            if faults:
                fault = f"{label} is missing" if value is None else faults[0]
                raise ValueError(
                    f"The state does not fit the optimiser: {fault}. Nothing was loaded. "
                    "Use an optimiser of the same class and options as the saved one."
                )
            state[key] = from_piece(label, value, parameters[name]).clone()
    param_groups = []
    for settings, own, group in zip(
        saved["param_groups"], optimizer.param_groups, groups, strict=True
    ):
        # The names, if any, follow this optimiser's order of parameters.
        names = {"param_names": own["param_names"]} if "param_names" in own else {}
        param_groups.append(own | settings | names | {"params": [index[name] for name in group]})
    return {"state": states, "param_groups": param_groups}


def _named_groups(module: nn.Module, optimizer: Optimizer) -> list[dict[str, nn.Parameter]]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Got a {type(optimizer).__name__} as the optimiser. Pass one torch.optim.Optimizer."
        )
    names = {parameter: name for name, parameter in module.named_parameters()}
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "The optimiser has a parameter that the module does not, so it has no name to be "
            "saved under. Pass a module that contains all of them."
        )
    return [{names[p]: p for p in group["params"]} for group in optimizer.param_groups]


def _summarise(
    name: str,
    parameter: nn.Parameter,
    state: dict[str, Any],
    probe: Callable[[torch.dtype, torch.device], dict[str, torch.dtype]],
) -> Summary:
    layout = layout_of(parameter)
    dtypes, rest = {}, {}
    for key, value in state.items():
        tensor = isinstance(value, torch.Tensor)
        # A scalar parameter has the shape of the step count, so there shapes tell nothing.
        if tensor and value.shape == parameter.shape:
            if parameter.dim() or key in probe(parameter.dtype, parameter.device):
                dtypes[key] = value.dtype
                continue
        elif tensor and value.dim() and layout is not None and len(layout.sources()) > 1:
            raise ValueError(
                f"The optimiser's {key!r} for {name} is neither a scalar nor a value for each "
                "element, so it cannot be resharded. Use an element-wise optimiser."
            )
        rest[key] = _copy(value)
    return dtypes, rest


def _merge(
    mine: dict[str, tuple[bool, Summary]], group: dist.ProcessGroup | None
) -> dict[str, Summary]:
    """Take each parameter's summary from the first rank that holds some of it and has stepped."""
    everyone: list[Any] = [mine]
    if dist.is_initialized():
        everyone *= dist.get_world_size(group)
        dist.all_gather_object(everyone, mine, group=group)
    merged: dict[str, Summary] = {}
    for wanted in (True, False):
        for theirs in everyone:
            for name, (holds, summary) in theirs.items():
                if holds == wanted:
                    merged.setdefault(name, summary)
    return merged


def _probe(
    optimizer: Optimizer, settings: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> dict[str, torch.dtype]:
    """Learn what an optimiser keeps for each element, by one step of a like one on a toy."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return {}
    kind = type(optimizer)
    accepted = inspect.signature(kind).parameters
    arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    group = {k: _copy(v) for k, v in settings.items() if k not in ("params", "param_names")}
    failure = None
    for sparse in (False, True):
        toy = nn.Parameter(torch.ones(2, 3, dtype=dtype, device=device))
        try:
            toy.grad = torch.ones_like(toy).to_sparse(1) if sparse else torch.ones_like(toy)
            like = kind([group | {"params": [toy]}], **arguments)
            like.step()
        except Exception as error:
            failure = failure or error
        else:
            return {
                key: value.dtype
                for key, value in like.state[toy].items()
                if isinstance(value, torch.Tensor) and value.shape == toy.shape
            }
    raise TypeError(
        f"A {kind.__name__} cannot be built from its own settings and stepped without a closure, "
        "so the state that it keeps is unknown. Give every parameter one step first."
    ) from failure


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)
