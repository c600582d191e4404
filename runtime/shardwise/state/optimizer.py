"""An optimiser's part of a checkpoint, keyed by parameter name and not by position."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise import comm
from shardwise.state import parts, trial
from shardwise.state.convert import from_piece, plain_copy, to_piece
from shardwise.state.entries import misfit
from shardwise.state.layout import layout_of
from shardwise.tensor import ShardedTensor

Dtypes = dict[str, torch.dtype]
# For one parameter: the dtype of each state that has a value for each element, and the other state.
Summary = tuple[Dtypes, dict[str, Any]]


def save(
    module: nn.Module, optimizer: Optimizer, team: comm.Team, *, to_load_into: bool
) -> dict[str, Any]:
    """With `to_load_into`, it is a copy, and has the same keys before the first step as after."""
    stepped: dict[str, Dtypes] = {}
    expected: dict[str, Dtypes] = {}
    with team.all_or_none():
        groups = named_groups(module, optimizer)
        for settings, group in zip(optimizer.param_groups, groups, strict=True):
            probe = functools.cache(
                functools.partial(trial.element_wise_state, optimizer, settings)
            )
            for name, parameter in group.items():
                if optimizer.state.get(parameter):
                    stepped[name] = _element_wise(name, parameter, optimizer, probe)
                elif to_load_into:
                    expected[name] = probe(parameter.dtype, parameter.device)
    parameters = {name: parameter for group in groups for name, parameter in group.items()}

    mine: dict[str, tuple[bool, Summary]] = {}
    for name, dtypes in stepped.items():
        state = optimizer.state[parameters[name]]
        rest = {key: plain_copy(value) for key, value in state.items() if key not in dtypes}
        mine[name] = parameters[name].numel() > 0, (dtypes, rest)
    summaries = team.from_first(_merged(team.to_first(mine)))

    tensors: dict[str, dict[str, torch.Tensor]] = {}
    for name, parameter in parameters.items():
        state = optimizer.state.get(parameter, {})
        dtypes = summaries[name][0] if name in summaries else expected.get(name, {})
        tensors[name] = {}
        for key, dtype in dtypes.items():
            values = state.get(key)
            if values is None and name in summaries:  # only other ranks' shards have stepped
                values = torch.zeros_like(parameter)
            tensors[name][key] = to_piece(values, parameter, dtype, team, copy=to_load_into)
    # Tuples are stored as one value each, so what is in them may differ from save to load.
    return {
        "state": tensors,
        "stepped": tuple((name, tuple(dtypes), rest) for name, (dtypes, rest) in summaries.items()),
        "param_groups": tuple(
            {key: plain_copy(value) for key, value in settings.items() if key != "params"}
            | {"params": tuple(group)}
            for settings, group in zip(optimizer.param_groups, groups, strict=True)
        ),
    }


def prepare(module: nn.Module, optimizer: Optimizer, saved: object) -> dict[str, Any]:
    """Check what `save` made against the optimiser, and give the argument of `load_state_dict`."""
    if not (isinstance(saved, Mapping) and {"stepped", "param_groups"} <= saved.keys()):
        raise ValueError(
            "The state holds no optimiser. Pass the optimiser when you save too, "
            "or leave it out here."
        )
    groups = named_groups(module, optimizer)
    ours, theirs = map(sorted, groups), (sorted(g["params"]) for g in saved["param_groups"])
    if list(ours) != list(theirs):
        raise ValueError(
            "The optimiser's parameter groups differ from the saved ones. Nothing was loaded. "
            "Give it the same parameters, in the same groups."
        )
    _check_kind(optimizer, groups, saved)
    parameters = {name: parameter for group in groups for name, parameter in group.items()}
    index = {name: position for position, name in enumerate(parameters)}
    states = {}
    for name, keys, rest in saved["stepped"]:
        states[index[name]] = state = copy.deepcopy(rest)
        for key in keys:
            label, value = f"{key} of {name}", saved.get("state", {}).get(name, {}).get(key)
            faults = misfit(label, value, parts.full_shape(parameters[name]))
            if faults:
                _refuse(f"{label} is missing" if value is None else faults[0])
            state[key] = from_piece(label, value, parameters[name]).clone()
    param_groups = []
    for settings, own, group in zip(
        saved["param_groups"], optimizer.param_groups, groups, strict=True
    ):
        # The names, if any, follow this optimiser's order of parameters.
        names = {"param_names": own["param_names"]} if "param_names" in own else {}
        param_groups.append(own | settings | names | {"params": [index[name] for name in group]})
    return {"state": states, "param_groups": param_groups}


def named_groups(module: nn.Module, optimizer: Optimizer) -> list[dict[str, nn.Parameter]]:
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


def _check_kind(
    optimizer: Optimizer, groups: list[dict[str, nn.Parameter]], saved: Mapping[str, Any]
) -> None:
    """Refuse the state of another class of optimiser. Version 1 tells that only by its keys."""
    kind = type(optimizer).__name__
    if "class" in saved:
        if saved["class"] != kind:
            _refuse(f"it was saved by {saved['class']}, and this is {kind}")
        return
    kept = {name: {*keys, *rest} for name, keys, rest in saved["stepped"]}
    for own, settings, group in zip(
        optimizer.param_groups, saved["param_groups"], groups, strict=True
    ):
        name = next((name for name in group if name in kept), None)
        if name is None:
            continue
        parameter = group[name]
        toy = (2,) * parameter.dim(), parameter.dtype, parameter.device
        needed = None
        with contextlib.suppress(TypeError):  # it cannot be tried, so its own load decides
            needed = set(trial.state_after_a_step(optimizer, own | settings, *toy))
        if needed is not None and not (needed and needed <= kept[name]):
            _refuse(f"{name} has {sorted(kept[name])}, but {kind} keeps {sorted(needed)}")


def _refuse(fault: str) -> NoReturn:
    raise ValueError(
        f"The state does not fit the optimiser: {fault}. Nothing was loaded. "
        "Use an optimiser of the same class and options as the saved one."
    )


def _element_wise(
    name: str,
    parameter: nn.Parameter,
    optimizer: Optimizer,
    probe: Callable[[torch.dtype, torch.device], Dtypes],
) -> Dtypes:
    """The parameter's states that have a value for each element. The rest are saved whole."""
    layout = None if isinstance(parameter, ShardedTensor) else layout_of(parameter)
    dtypes = {}
    for key, value in optimizer.state[parameter].items():
        if not isinstance(value, torch.Tensor):
            continue
        if value.shape == parameter.shape:
            # A scalar parameter has the shape of the step count, so there shapes tell nothing.
            if parameter.dim() or _is_per_element(key, value, parameter, probe):
                dtypes[key] = value.dtype
        elif value.dim() and layout is not None and len(layout.sources()) > 1:
            raise ValueError(
                f"The optimiser's {key!r} for {name} is neither a scalar nor a value for each "
                "element, so it cannot be resharded. Use an element-wise optimiser, "
                "or shard_module(mesh=...)."
            )
    return dtypes


def _is_per_element(
    key: str,
    value: torch.Tensor,
    scalar: nn.Parameter,
    probe: Callable[[torch.dtype, torch.device], Dtypes],
) -> bool:
    try:
        return key in probe(scalar.dtype, scalar.device)
    except TypeError:
        return isinstance(value, ShardedTensor)


def _merged(everyone: list[dict[str, tuple[bool, Summary]]]) -> dict[str, Summary]:
    """Take each parameter's summary from the first rank that holds some of it and has stepped."""
    merged: dict[str, Summary] = {}
    for wanted in (True, False):
        for theirs in everyone:
            for name, (holds, summary) in theirs.items():
                if holds == wanted:
                    merged.setdefault(name, summary)
    return merged
