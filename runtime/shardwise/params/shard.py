"""`shard_module`: check a module, cut its parameters into shards, and hook it."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from shardwise import comm
from shardwise.params import slots
from shardwise.params.broadcast import from_rank0
from shardwise.params.bucket import Bucket
from shardwise.params.members import Members, refuse_call_outside_unit
from shardwise.params.offload import Uploader, to_rest
from shardwise.params.options import Options
from shardwise.params.rows import RowLayout, reshape_in_place
from shardwise.params.torch_private import parameter_table
from shardwise.params.unit import Unit, all_units, own_units
from shardwise.state import layout_of, set_layout, stamp_shards

M = TypeVar("M", bound=nn.Module)


def shard_module(
    module: M,
    *,
    strategy: str = "full_shard",
    device: torch.device | str | int | None = None,
    cpu_offload: bool = False,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> M:
    """Shard, in place, the parameters of `module` that no inner module has sharded. Return it.

    Every rank of `group` must call this, on inner modules first, and starts from rank 0's values.

    Args:
        strategy: "full_shard" frees whole parameters after forward and gathers them again for
            backward; "shard_grad_op" keeps them in between; "no_shard" keeps them always.
        device: Where compute happens. By default, where the module is.
        cpu_offload: Keep shards and their gradients on the CPU.
        param_dtype: Compute in this dtype. Floating-point inputs are cast to it; shards are not.
        reduce_dtype: Sum gradients in this dtype. By default, the dtype of compute.
        group: The ranks that share the module. By default, all.
    """
    _check_group(group)
    with comm.all_or_none(group):
        _check_module(module)
        members = dict(unit_members(module))
        parameters = {
            prefix + name: parameter
            for prefix, member in members.items()
            for name, parameter in _own_parameters(member).items()
        }
        buffers = {
            prefix + name: buffer
            for prefix, member in members.items()
            for name, buffer in member.named_buffers(recurse=False)
        }
        tensors = parameters | buffers
        for name, tensor in tensors.items():
            _check_tensor(name, tensor)
        device = _compute_device(module, tensors, device)
        options = Options(strategy, device, cpu_offload, param_dtype, reduce_dtype, group)
        for name, parameter in parameters.items():
            _check_tie(name, parameter, options)
    comm.require_same(_describe(tensors, options), "the module to shard", group)

    whole = [p for p in dict.fromkeys(parameters.values()) if layout_of(p) is None]
    values = from_rank0([*whole, *buffers.values()], options)
    for parameter in whole:
        _cut(parameter, next(values), options)
    for buffer in buffers.values():
        buffer.data = next(values).to(options.device)
    _make_units(module, members, options)
    stamp_shards(module)
    return module


def unit_members(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The module and those within it, as far as the next units, each with its keys' prefix."""
    yield prefix, module
    for name, child in module.named_children():
        if not own_units(child):
            yield from unit_members(child, f"{prefix}{name}.")


def _own_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """Leaves out those that something else has sharded, such as embedding tables."""
    return {
        name: parameter
        for name, parameter in parameter_table(module).items()
        if parameter is not None and isinstance(layout_of(parameter), RowLayout | None)
    }


def _cut(parameter: torch.Tensor, value: torch.Tensor, options: Options) -> None:
    layout = RowLayout.of(tuple(parameter.shape), options)
    reshape_in_place(parameter, to_rest(layout.shard(value), options, copy=True))
    set_layout(parameter, layout)


def _make_units(module: nn.Module, members: dict[str, nn.Module], options: Options) -> None:
    kinds: defaultdict[tuple[torch.dtype, bool], list[slots.Slot]] = defaultdict(list)
    mixed = options.param_dtype is not None or options.reduce_dtype is not None
    for member in dict.fromkeys(members.values()):
        # Batch norm needs its weights in the dtype of its statistics, whatever its input's is.
        has_statistics = getattr(member, "running_mean", None) is not None
        names = list(_own_parameters(member))
        if names and member is not module and not slots.is_claimed(member):
            member.register_forward_pre_hook(refuse_call_outside_unit, prepend=True)
        for slot in slots.claim(member, names):
            exempt = has_statistics or not slot.parameter.is_floating_point()
            kinds[slot.parameter.dtype, mixed and exempt].append(slot)
    exact = dataclasses.replace(options, param_dtype=None, reduce_dtype=None)
    buckets = [Bucket(held, exact if exempt else options) for (_, exempt), held in kinds.items()]
    watched = Members(members.items())
    for bucket in buckets:
        Unit(module, bucket, options.param_dtype, watched)
    if not buckets:
        Unit(module, None, options.param_dtype, watched)

    outermost, *inner = all_units(module)
    outermost.inner = inner
    for unit in inner:
        unit.schedule = outermost.schedule
    # One stream for all, as the allocator reuses a block only on the stream that it was made on.
    uploader = functools.cache(Uploader)
    for unit in (outermost, *inner):
        if unit.bucket is not None and unit.bucket.options.uploads:
            unit.bucket.uploader = uploader(unit.bucket.options.device)


def _compute_device(
    module: nn.Module, tensors: dict[str, torch.Tensor], given: torch.device | str | int | None
) -> torch.device:
    if given is not None:
        # A tensor's device has the index that a name like "cuda" leaves out.
        return torch.empty(0, device=given).device
    devices = {
        layout.options.device if isinstance(layout := layout_of(t), RowLayout) else t.device
        for t in tensors.values()
    }
    if len(devices) > 1:
        raise ValueError(
            f"The module is on several devices ({', '.join(sorted(map(str, devices)))}). "
            "Pass device= to say where it should compute."
        )
    return devices.pop() if devices else torch.device("cpu")


def _describe(tensors: dict[str, torch.Tensor], options: Options) -> list[str]:
    settings = ("strategy", "param_dtype", "reduce_dtype")
    return [f"{name}={getattr(options, name)!r}" for name in settings] + [
        f"{name} as {t.dtype}{list(layout.shape if (layout := layout_of(t)) else t.shape)}"
        + (" with a gradient" if t.requires_grad else "")
        for name, t in tensors.items()
    ]


def _check_group(group: dist.ProcessGroup | None) -> None:
    if not dist.is_initialized():
        raise RuntimeError(
            "shard_module needs a process group. Call torch.distributed.init_process_group first."
        )
    if dist.get_rank(group) < 0:
        raise ValueError(
            f"Rank {dist.get_rank()} is not in the group. Call shard_module on its members only."
        )


def _check_module(module: nn.Module) -> None:
    kind = type(module).__name__
    if not isinstance(module, nn.Module):
        raise TypeError(f"shard_module got a {kind}. Pass a torch.nn.Module.")
    if own_units(module):
        raise ValueError(f"This {kind} is sharded already. Call shard_module once on each module.")
    if slots.is_claimed(module):
        raise ValueError(
            f"This {kind} is sharded already, as part of a module around it. "
            "Shard inner modules first."
        )
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise TypeError(
            f"A {kind} has no forward, so nothing would gather its parameters. "
            "Shard the modules in it, or the one that calls them."
        )


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(
            f"{name} has no values yet, as it is lazy or on 'meta'. Initialise it before sharding."
        )
    if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is a {type(tensor).__name__} with layout {tensor.layout}, which cannot be "
            "cut into rows. Use plain, dense tensors."
        )


def _check_tie(name: str, parameter: torch.Tensor, options: Options) -> None:
    if not isinstance(layout := layout_of(parameter), RowLayout):
        return
    if layout.summoned:
        raise RuntimeError(f"{name} is inside summon_full_params. Shard after the block.")
    first, second = (
        (o.sharded, o.resting_device, o.group or dist.group.WORLD)
        for o in (layout.options, options)
    )
    if first != second:
        raise ValueError(
            f"{name} is tied to a parameter that was sharded in another way. Give both modules "
            "the same group, device and cpu_offload, and use 'no_shard' for both or neither."
        )
