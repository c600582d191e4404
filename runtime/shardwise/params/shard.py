"""`shard_module`: check a module, cut its parameters into shards, and hook it."""

import dataclasses
import functools
import secrets
from collections import defaultdict
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise import comm
from shardwise.params import checks, cutting, slots
from shardwise.params.bucket import Bucket
from shardwise.params.contents import Contents, own_parameters, parallel_grid
from shardwise.params.conversion import keep_sharded
from shardwise.params.generation import cover_generate
from shardwise.params.members import Members, refuse_call_outside_unit
from shardwise.params.offload import Uploader
from shardwise.params.options import Options
from shardwise.params.rows import RowLayout, row_layout
from shardwise.params.unit import Unit, all_units, own_units
from shardwise.state import layout_of, on_the_modules_gpu, watch_state_dict
from shardwise.tensor.grid import Grid

M = TypeVar("M", bound=nn.Module)


@on_the_modules_gpu
def shard_module(
    module: M,
    *,
    mesh: DeviceMesh | None = None,
    strategy: str = "full_shard",
    device: torch.device | str | int | None = None,
    cpu_offload: bool = False,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> M:
    """Shard, in place, the parameters of `module` that no inner module has sharded. Return it.

    Every rank must call this, on inner modules first, and starts from the first rank's values.

    Args:
        mesh: The ranks that share the module, each with its own batch. Parameters become
            `ShardedTensor`s, sharded over its last dimension and replicated over a first one.
            They may be on 'meta', or be `ShardedTensor`s on another dimension of a larger mesh.
        strategy: "full_shard" frees whole parameters after forward and gathers them again for
            backward; "shard_grad_op" keeps them in between; "no_shard" keeps them always.
        device: Where compute happens. By default, where the module is, or the mesh's accelerator.
        cpu_offload: Keep shards and their gradients on the CPU.
        param_dtype: Compute in this dtype. Floating-point inputs are cast to it; shards are not.
        reduce_dtype: Sum gradients in this dtype. By default, the dtype of compute.
        group: In place of `mesh`, the ranks that share the module; by default, all. Parameters
            then stay plain tensors, which hold this rank's rows.
    """
    checks.check_group(group, mesh)
    grid = None if mesh is None else Grid.of(mesh)
    team = comm.Team.of(group) if grid is None else comm.Team(grid.axes)
    beside = None if grid is None else _tensor_parallelism(module)
    across = comm.Team(() if beside is None else beside.axes)
    with across.all_or_none(), team.all_or_none():
        checks.check_module(module)
        contents = Contents.of(module)
        for name, tensor in contents.tensors.items():
            checks.check_tensor(name, tensor, on_mesh=grid is not None)
        options = Options(
            strategy,
            _compute_device(contents, device, grid),
            cpu_offload,
            param_dtype,
            reduce_dtype,
            group if grid is None else grid.axes[-1].group,
            grid,
            frozenset(_ranks(group, mesh)),
        )
        for name, parameter in contents.parameters.items():
            checks.check_parameter(name, parameter, options, beside)
        checks.check_nesting(module, contents, options)
    description = checks.describe(contents, options)
    comm.Team(across.axes + team.axes).require_same(description, "the module to shard")
    # Not from torch's or Python's generator, which the program may have seeded, or rely on.
    seed, _ = team.bounds(secrets.randbits(62))
    options = dataclasses.replace(options, seed=seed)

    if beside is not None:
        cutting.join_tensor_parallelism(module, options, beside)
    cutting.cut(contents, options, beside)
    _make_units(module, contents, options)
    cover_generate(module)
    watch_state_dict(module)
    return module


def _tensor_parallelism(module: object) -> Grid | None:
    """The mesh that the module's parameters lie on already: its own, or else its inner units'."""
    if not isinstance(module, nn.Module):
        return None
    parameters = [*Contents.of(module).parameters.values(), *module.parameters()]
    return next(filter(None, map(parallel_grid, parameters)), None)


def _ranks(group: dist.ProcessGroup | None, mesh: DeviceMesh | None) -> list[int]:
    if mesh is None:
        return dist.get_process_group_ranks(comm.Axis.of(group).group)
    return mesh.mesh.flatten().tolist()


def _compute_device(
    contents: Contents, given: torch.device | str | int | None, grid: Grid | None
) -> torch.device:
    devices = set()
    for tensor in contents.tensors.values():
        if not tensor.is_meta:
            layout = layout_of(tensor)
            devices.add(layout.options.device if isinstance(layout, RowLayout) else tensor.device)
    if given is None and grid is not None and grid.device_type != "cpu":
        devices = {device for device in devices if device.type == grid.device_type}
        given = None if devices else grid.device_type
    if given is not None:
        # A tensor's device has the index that a name like "cuda" leaves out.
        return torch.empty(0, device=given).device
    if len(devices) > 1:
        raise ValueError(
            f"The module is on several devices ({', '.join(sorted(map(str, devices)))}). "
            "Pass device= to say where it should compute."
        )
    return devices.pop() if devices else torch.device("cpu")


def _make_units(module: nn.Module, contents: Contents, options: Options) -> None:
    members = list(dict.fromkeys(contents.members.values()))
    kinds: defaultdict[tuple[Options, torch.dtype, comm.Team], list[slots.Slot]] = defaultdict(list)
    for member in members:
        names = list(own_parameters(member))
        if names and member is not module and not slots.is_claimed(member):
            member.register_forward_pre_hook(refuse_call_outside_unit, prepend=True)
        for slot in slots.claim(member, names):
            parameter = slot.parameter
            kind = _options_for(parameter, member, options)
            kinds[kind, parameter.dtype, row_layout(parameter).twins].append(slot)
        if options.grid is not None:
            keep_sharded(member, options)
    watched = Members(contents.members.items())
    owner = f"a {type(module).__name__}"
    buckets = [Bucket(held, kind, owner) for (kind, _, _), held in kinds.items()]
    for bucket in buckets:
        Unit(module, bucket, options.param_dtype, watched)
    if not buckets:
        Unit(module, None, options.param_dtype, watched)

    outermost, *inner = all_units(module)
    outermost.inner = inner
    outermost.within = [unit for unit in inner if unit not in own_units(module)]
    for unit in inner:
        unit.schedule = outermost.schedule
    # One stream for all, as the allocator reuses a block only on the stream that it was made on.
    uploader = functools.cache(Uploader)
    for unit in (outermost, *inner):
        if unit.bucket is not None and unit.bucket.options.uploads:
            unit.bucket.uploader = uploader(unit.bucket.options.device)


def _options_for(parameter: torch.Tensor, member: nn.Module, options: Options) -> Options:
    options = options.for_shape(row_layout(parameter).shape)
    # Batch norm needs its weights in the dtype of its statistics, whatever its input's is.
    has_statistics = getattr(member, "running_mean", None) is not None
    if has_statistics or not parameter.is_floating_point():
        return dataclasses.replace(options, param_dtype=None, reduce_dtype=None)
    return options
