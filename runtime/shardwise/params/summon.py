"""`summon_full_params`: whole parameters, for a while, outside forward and backward."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from shardwise import comm
from shardwise.params.bucket import Bucket
from shardwise.params.contents import unit_members
from shardwise.params.offload import to_rest
from shardwise.params.options import Options
from shardwise.params.rows import row_layout
from shardwise.params.slots import Slot, slots_of
from shardwise.params.unit import all_units, reducers
from shardwise.state import set_layout
from shardwise.state.parts import holders
from shardwise.tensor.torch_private import in_backward


@contextlib.contextmanager
def summon_full_params(
    module: nn.Module,
    *,
    recurse: bool = True,
    writeback: bool = True,
    rank0_only: bool = False,
    offload_to_cpu: bool = False,
    with_grads: bool = False,
) -> Iterator[None]:
    """Make the module's parameters whole, in their own dtype, on the compute device.

    Every rank must enter the block. Leaving it takes no communication.

    Args:
        recurse: Include the modules within this one that were sharded separately.
        writeback: Keep what is written inside. Each rank keeps its own shard of what it wrote.
        rank0_only: Make them whole on the first rank alone. Needs `writeback=False`.
        offload_to_cpu: Put the whole parameters on the CPU.
        with_grads: Make `.grad` whole too. Without this it is None inside.
    """
    _refuse_writeback_on_rank0(writeback, rank0_only)
    buckets = _buckets(module, recurse)
    if with_grads:
        for reducer in reducers(module):
            reducer.settle()
    with contextlib.ExitStack() as stack:
        for bucket in buckets:
            stack.enter_context(_marked(bucket.parameters))
            keep = _keeps_whole(bucket, rank0_only)
            device = torch.device("cpu") if offload_to_cpu else bucket.options.device
            values, grads = _gather(bucket, device if keep else None, with_grads)
            for parameter, value, grad in zip(bucket.parameters, values, grads, strict=False):
                shard_grad = parameter.grad
                shard = _become(parameter, value, grad)
                stack.callback(_restore, parameter, shard, shard_grad, writeback, with_grads)
        yield


def _refuse_writeback_on_rank0(writeback: bool, rank0_only: bool) -> None:
    if writeback and rank0_only:
        raise ValueError(
            "writeback=True needs full parameters on every rank, but rank0_only=True "
            "gathers them on rank 0 alone. Pass writeback=False."
        )


def _keeps_whole(bucket: Bucket, rank0_only: bool) -> bool:
    return not rank0_only or _team(bucket).rank == 0


def _team(bucket: Bucket) -> comm.Team:
    return holders(bucket.parameters[0]) or bucket.options.team


def _buckets(module: nn.Module, recurse: bool) -> list[Bucket]:
    """The parameters to summon, each once, grouped by the call that sharded them and by dtype."""
    members = module.modules() if recurse else (member for _, member in unit_members(module))
    slots = [slot for member in members for slot in slots_of(member)]
    running = any(unit.schedule.running for unit in all_units(module))
    if running or in_backward() or any(slot.occupied for slot in slots):
        raise RuntimeError(
            "summon_full_params was called during a forward or backward pass, which is using the "
            "parameters. Call it between passes; a module's own forward sees them whole already."
        )
    kinds: dict[tuple[Options, torch.dtype], list[Slot]] = {}
    for slot in slots:
        slot.check()
        layout = row_layout(slot.parameter)
        if layout.summoned:
            raise RuntimeError(
                "These parameters are inside summon_full_params already. Leave that block first."
            )
        kinds.setdefault((layout.options, slot.parameter.dtype), []).append(slot)
    owner = f"summon_full_params on a {type(module).__name__}"
    return [Bucket(held, options, owner) for (options, _), held in kinds.items()]


@contextlib.contextmanager
def _marked(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    layouts = {parameter: row_layout(parameter) for parameter in parameters}
    for parameter, layout in layouts.items():
        set_layout(parameter, dataclasses.replace(layout, summoned=True))
    try:
        yield
    finally:
        for parameter, layout in layouts.items():
            set_layout(parameter, layout)


@torch.inference_mode(False)  # a parameter cannot hold an inference tensor
def _gather(
    bucket: Bucket, device: torch.device | None, with_grads: bool
) -> tuple[list[torch.Tensor], Sequence[torch.Tensor | None]]:
    """Whole values and gradients on `device`. With no device, only help the others get theirs."""
    parameters, team, rows = bucket.parameters, _team(bucket), bucket.rows()
    values = _wholes(bucket, rows, device)
    if not with_grads:
        return values, [None] * len(values)
    mine = [parameter.grad is not None for parameter in parameters]
    present = team.sum_(torch.tensor(mine, dtype=torch.int32, device=team.device)).tolist()
    shards = [
        torch.zeros_like(shard) if p.grad is None else row_layout(p).rows(p.grad)
        for p, shard in zip(parameters, rows, strict=True)
    ]
    grads = _wholes(bucket, shards, device)
    return values, [grad if count else None for grad, count in zip(grads, present, strict=False)]


def _wholes(
    bucket: Bucket, shards: Sequence[torch.Tensor], device: torch.device | None
) -> list[torch.Tensor]:
    gathered = bucket.gather(shards, shards[0].dtype).wait()
    bucket.packing.check(gathered)
    layouts = bucket.layouts()
    if device is None and not any(layout.is_parallel for layout in layouts):
        return []
    buffer = gathered.new_empty(bucket.packing.numel)
    bucket.packing.unpack(gathered, buffer)
    wholes = []
    for layout, view in zip(layouts, bucket.packing.views(buffer), strict=True):
        whole = layout.to_whole(view)
        if device is not None:
            # Each gets memory of its own, as safetensors, for one, refuses tensors that share it.
            wholes.append(whole.to(device, copy=True))
    return wholes


def _become(
    parameter: nn.Parameter, value: torch.Tensor, grad: torch.Tensor | None
) -> torch.Tensor:
    """Return what the parameter was."""
    previous = row_layout(parameter).exchange(parameter, value)
    parameter.grad = grad
    return previous


@torch.inference_mode(False)
def _restore(
    parameter: nn.Parameter,
    shard: torch.Tensor,
    shard_grad: torch.Tensor | None,
    writeback: bool,
    with_grads: bool,
) -> None:
    layout, whole_grad = row_layout(parameter), parameter.grad
    whole = _become(parameter, shard, shard_grad).detach()
    if not writeback:
        return
    if whole.shape != layout.full_shape:
        raise ValueError(
            f"A parameter of shape {list(layout.full_shape)} was given shape {list(whole.shape)} "
            "inside summon_full_params, so it keeps its old values. Change shapes before "
            "shard_module."
        )
    # Through `.data`, so that a forward before the block may still have its backward.
    parameter.data.copy_(layout.at_rest(layout.cut(layout.from_whole(whole))))
    if with_grads and whole_grad is None:
        parameter.grad = None
    elif with_grads and whole_grad is not None:
        rows = layout.cut(layout.from_whole(whole_grad.detach()))
        parameter.grad = layout.at_rest(to_rest(rows, layout.options, copy=True))
