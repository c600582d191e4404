"""`assert_replicated` passes for equal values, and otherwise says which, where and by how much."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import rankwise
import shardwise as sw


def complaint(value, group=None):
    with pytest.raises(AssertionError) as failure:
        rankwise.assert_replicated(value, group)
    return str(failure.value).splitlines()


@pytest.mark.ranks(3)
def test_values_of_every_kind(rank, rank_device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(rank_device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2).to(rank_device)).square().sum().backward()
    optimizer.step()
    odd = torch.tensor([torch.nan, -0.0 if rank else 0.0]), torch.eye(2).to_sparse(), torch.ones(0)
    plain = {"step": 3, "name": "run", "none": None, "set": {1, 2}, "array": np.ones(2)}
    rankwise.assert_replicated([model, optimizer, model.parameters(), odd, plain])

    with torch.no_grad():
        model[0].bias.fill_(1)[1] += 0.5 * (rank == 0)
    assert complaint({"model": model}) == [
        "model.0.bias is not replicated: it differs on rank 0",
        "",
        "  ranks 1-2   float32[2]",
        "  rank 0      float32[2]: 1 of 2 elements differ, by at most 0.5 (relative error 0.35)",
    ]

    optimizer.state[model[1].weight]["exp_avg"] += rank == 2
    assert complaint(optimizer)[0] == "state[2].exp_avg is not replicated: it differs on rank 2"
    assert complaint(1.5 if rank == 1 else 1)[2:] == [
        "  ranks 0,2   1",
        "  rank 1      1.5, which differs by 0.5",
    ]
    assert complaint({"a": 1} if rank else {})[-1] == "  rank 0      has no such key"
    assert complaint(torch.ones(1 + (rank == 2)))[-1] == "  rank 2      float32[2]"
    with pytest.raises(TypeError, match=r"cannot compare \[0\], which is a object"):
        rankwise.assert_replicated([object()])


@pytest.mark.ranks(4)
def test_groups_and_distributed_tensors(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    rows = torch.full((2,), float(rank % 2))
    rankwise.assert_replicated(rows, mesh.get_group(0))
    assert complaint(rows, mesh.get_group(1))[0].endswith(f"differs on rank {rank | 1}")

    def both_kinds(local):
        yield DTensor.from_local(local, mesh, [Replicate(), Shard(0)])
        yield sw.ShardedTensor.from_local(local, mesh, [sw.Replicate(), sw.Shard(0)])

    rankwise.assert_replicated(both_kinds(rows))
    for tensor in both_kinds(rows + (rank == 3)):
        assert complaint(tensor)[0] == "the value is not replicated: it differs on rank 3"

    pair = dist.new_group([0, 1])
    if rank > 1:
        with pytest.raises(ValueError, match="is not in the group"):
            rankwise.assert_replicated(1, pair)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="there is no process group"):
        rankwise.assert_replicated(1)
