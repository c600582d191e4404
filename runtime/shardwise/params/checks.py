"""What `shard_module` refuses. No check changes anything, or communicates."""

import torch
import torch.distributed as dist
from torch import nn

from shardwise.params import slots
from shardwise.params.contents import Contents, parallel_grid
from shardwise.params.options import Options
from shardwise.params.rows import RowLayout
from shardwise.params.unit import own_units
from shardwise.state import layout_of
from shardwise.state.parts import full_shape
from shardwise.tensor import Partial, ShardedTensor
from shardwise.tensor.grid import Grid


def check_group(group: dist.ProcessGroup | None, mesh: object) -> None:
    if not dist.is_initialized():
        raise RuntimeError(
            "shard_module needs a process group. Call torch.distributed.init_process_group first."
        )
    if group is not None and mesh is not None:
        raise ValueError("Both mesh= and group= say which ranks share the module. Pass only mesh=.")
    if dist.get_rank(group) < 0:
        raise ValueError(
            f"Rank {dist.get_rank()} is not in the group. Call shard_module on its members only."
        )


def check_module(module: nn.Module) -> None:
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


def check_tensor(name: str, tensor: torch.Tensor, *, on_mesh: bool) -> None:
    if nn.parameter.is_lazy(tensor) or (tensor.is_meta and not on_mesh):
        raise ValueError(
            f"{name} has no values yet, as it is lazy or on 'meta'. Initialise it before sharding."
            + (" With mesh=, it may stay on 'meta'." if type(tensor) is nn.Parameter else "")
        )
    if isinstance(tensor, ShardedTensor):
        if not on_mesh:
            raise TypeError(f"{name} is a ShardedTensor. To shard it further, pass mesh=.")
        if Partial() in tensor.placements:
            raise ValueError(f"{name} is a pending sum. Give it Shard or Replicate placements.")
    elif type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is a {type(tensor).__name__} with layout {tensor.layout}, which cannot be "
            "cut into rows. Use plain, dense tensors."
        )


def check_parameter(
    name: str, parameter: torch.Tensor, options: Options, beside: Grid | None
) -> None:
    layout = layout_of(parameter)
    if isinstance(layout, RowLayout):
        _check_tie(name, layout, options)
    grid = parallel_grid(parameter)
    if grid is None or beside is None:
        return
    if grid.name != beside.name:
        raise ValueError(
            f"{name} lies on {grid.name}, but another parameter on {beside.name}. Put all the "
            "tensor parallelism of a sharded module on one mesh."
        )
    for axis in grid.axes:
        if len(options.ranks & set(dist.get_process_group_ranks(axis.group))) > 1:
            raise ValueError(
                f"{name} already lies on {grid.name}, which has ranks of mesh= too. Use two "
                'dimensions of one mesh: distribute on mesh["tp"], and pass mesh=mesh["dp"].'
            )


def check_nesting(module: nn.Module, contents: Contents, options: Options) -> None:
    """An inner unit's gradients are averaged over its own ranks, whatever lies around it."""
    for name, inner in module.named_modules():
        for unit in own_units(inner):
            theirs = options.ranks if unit.bucket is None else unit.bucket.options.ranks
            if theirs != options.ranks and (contents.parameters or not theirs >= options.ranks):
                raise ValueError(
                    f"{name} is sharded over ranks {sorted(theirs)}, and the module around it "
                    f"would be over ranks {sorted(options.ranks)}, so their gradients would be "
                    "those of different batches. Give both the same ranks. For hybrid sharding, "
                    "pass both a 2-D mesh=."
                )


def describe(contents: Contents, options: Options) -> list[str]:
    """All that must be the same on every rank."""
    settings = ("strategy", "param_dtype", "reduce_dtype")
    return [f"{name}={getattr(options, name)!r}" for name in settings] + [
        f"{name} as {tensor.dtype}{list(full_shape(tensor))}"
        + (f" placed as {list(tensor.placements)}" if isinstance(tensor, ShardedTensor) else "")
        + (" on 'meta'" if tensor.is_meta else "")
        + (" with a gradient" if tensor.requires_grad else "")
        for name, tensor in contents.tensors.items()
    ]


def _check_tie(name: str, layout: RowLayout, options: Options) -> None:
    if layout.summoned:
        raise RuntimeError(f"{name} is inside summon_full_params. Shard after the block.")
    first, second = (
        (o.sharded, o.resting_device, o.grid.name if o.grid else o.group or dist.group.WORLD)
        for o in (layout.options, options.for_shape(layout.shape))
    )
    if first != second:
        ranks = "mesh" if options.grid or layout.options.grid else "group"
        raise ValueError(
            f"{name} is tied to a parameter that was sharded in another way. Give both modules "
            f"the same {ranks}, device and cpu_offload, and use 'no_shard' for both or neither."
        )
