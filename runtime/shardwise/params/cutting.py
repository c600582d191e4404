"""Turn whole parameters into shards. Every rank starts from the first rank's values."""

from collections.abc import Sequence

import torch
from torch import nn

from shardwise import comm
from shardwise.params.broadcast import from_first_rank
from shardwise.params.contents import Contents
from shardwise.params.offload import to_rest
from shardwise.params.on_mesh import MeshLayout, parallel_placements
from shardwise.params.options import Options
from shardwise.params.rows import RowLayout
from shardwise.state import layout_of, set_layout
from shardwise.tensor import ShardedTensor
from shardwise.tensor.grid import Grid


def cut(contents: Contents, options: Options, beside: Grid | None) -> None:
    """Shard the parameters that nothing has yet, and put the buffers where compute happens."""
    whole = [p for p in dict.fromkeys(contents.parameters.values()) if layout_of(p) is None]
    parallel = [parameter for parameter in whole if isinstance(parameter, ShardedTensor)]
    plain = [parameter for parameter in whole if not isinstance(parameter, ShardedTensor)]
    everyone = comm.Team((beside.axes if beside else ()) + options.team.axes)
    for parameters, team in ((plain, everyone), (parallel, options.team)):
        values = from_first_rank(parameters, team, options.device)
        for parameter, value in zip(parameters, values, strict=True):
            layout = _layout(parameter, options, beside)
            _place(parameter, layout, layout.cut(value))
    _share_buffers(list(contents.buffers.values()), everyone, options.device)
    for buffer in contents.buffers.values():
        if not buffer.is_meta:
            buffer.data = buffer.data.to(options.device)


def join_tensor_parallelism(module: nn.Module, options: Options, beside: Grid) -> None:
    """Replicate over `beside` the inner units that had no parameter to tell them of it.

    Ops on all of a model's parameters, such as the norm of its gradients, need them on one mesh.
    """
    team, device = comm.Team(beside.axes), options.device
    layouts = {parameter: layout_of(parameter) for parameter in module.parameters()}
    strays = {
        parameter: layout
        for parameter, layout in layouts.items()
        if isinstance(layout, MeshLayout)
        and layout.beside is None
        and layout.options.ranks == options.ranks
    }
    values = from_first_rank(list(strays), team, device)
    for (parameter, layout), rows in zip(strays.items(), values, strict=True):
        _place(parameter, MeshLayout.on(parameter, layout.options, beside, None), rows)
    _share_buffers(list(module.buffers()), team, device)


def _layout(parameter: torch.Tensor, options: Options, beside: Grid | None) -> RowLayout:
    shape = tuple(parameter.shape)
    if options.grid is None:
        return RowLayout.of(shape, options)
    return MeshLayout.on(
        parameter, options.for_shape(shape), beside, parallel_placements(parameter)
    )


def _place(parameter: nn.Parameter, layout: RowLayout, rows: torch.Tensor) -> None:
    rows = rows.new_empty(rows.shape) if rows.is_meta else to_rest(rows, layout.options, copy=True)
    layout.exchange(parameter, layout.at_rest(rows))
    set_layout(parameter, layout)


def _share_buffers(buffers: Sequence[torch.Tensor], team: comm.Team, device: torch.device) -> None:
    # A sharded buffer is its owner's to fill.
    plain = [b for b in buffers if not (isinstance(b, ShardedTensor) or b.is_meta)]
    for buffer, value in zip(plain, from_first_rank(plain, team, device), strict=True):
        buffer.data = value.to(buffer.device)
