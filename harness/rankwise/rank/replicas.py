"""Tells the supervisor, in a strict test, what each optimiser step has made of the replicas."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise.numerics import internals
from rankwise.numerics.distance import as_real, magnitude
from rankwise.numerics.values import Unreadable, checksum, dtype_name, is_distributed, read
from rankwise.patching import patch
from rankwise.rank import context, frames
from rankwise.rank.provenance import ModuleNames
from rankwise.verdict.events import Digest, Stepped

# Both are of all ranks in this process.
_wrappers: WeakSet[DistributedDataParallel] = WeakSet()
_steps: WeakKeyDictionary[torch.optim.Optimizer, int] = WeakKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_post_hook(_after_step)
    for name in ("__init__", "__setstate__"):
        reason = "a parameter does not know that DDP replicates it"
        patch(DistributedDataParallel, name, _noting_the_wrapper(name), reason=reason)


def _noting_the_wrapper(name: str) -> Any:
    method = getattr(DistributedDataParallel, name)

    @functools.wraps(method)
    def noting(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        _wrappers.add(self)

    return noting


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or context.running is None:
        return
    observer = context.running.observer
    if observer.locator is None or not (observer.locator.strict and observer.checking):
        return
    number = _steps[optimizer] = _steps.get(optimizer, 0) + 1
    digests: dict[dist.ProcessGroup, list[Digest]] = {}
    meshes = internals.Meshes()
    for key, name, parameter, groups in _replicated(optimizer, observer.locator.names):
        try:
            values, _ = read(parameter, copy=False, meshes=meshes)
        except Unreadable:
            continue
        digest = Digest(key, name, checksum(values), magnitude(as_real(values)))
        for group in groups:
            digests.setdefault(group, []).append(digest)
    site, _ = frames.find_site(None)
    for group, held in digests.items():
        followed = observer.groups.find(group)
        if followed is not None:
            observer.stepped(Stepped(followed.group, number, frames.line_at(site), tuple(held)))


def _replicated(
    optimizer: torch.optim.Optimizer, known: ModuleNames
) -> Iterator[tuple[str, str, torch.Tensor, list[dist.ProcessGroup]]]:
    """A key that all ranks give the parameter, its name, and the groups that hold it alike."""
    in_ddp: dict[int, tuple[str, dist.ProcessGroup]] = {}
    for wrapper in list(_wrappers):
        for name, parameter in wrapper.module.named_parameters():
            if name not in wrapper.parameters_to_ignore:
                in_ddp[id(parameter)] = name, wrapper.process_group
    names = known.of_parameters()
    seen: Counter[str] = Counter()  # one optimiser may step two models that use the same names
    stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for index, parameter in enumerate(stepped):
        groups = internals.replica_groups(parameter) if is_distributed(parameter) else []
        form = f"{dtype_name(parameter.dtype)}{list(parameter.shape)}"
        key, name = f"#{index}", names.get(id(parameter), f"parameter #{index} ({form})")
        if id(parameter) in in_ddp:
            # By name, as under ZeRO each rank's optimiser has other parameters.
            name, group = in_ddp[id(parameter)]
            seen[name] += 1
            key = f"{name} {seen[name]}"
            groups.append(group)
        groups = [group for group in groups if group.size() > 1]
        if groups:
            yield key, name, parameter, groups
