"""`check="strict"`, `calls(where=True)`, and how rankwise's own calls stay out of the way."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import rankwise

pytestmark = pytest.mark.ranks(2, check="strict")


def test_roots_and_unchecked_blocks_may_have_lines_of_their_own(rank):
    value = torch.ones(1)
    if rank == 0:
        dist.broadcast(value, 0)
        dist.send(value, 1)
        dist.barrier()
        with rankwise.unchecked():
            dist.all_reduce(value)
    else:
        dist.broadcast(value, 0)
        dist.recv(value, 0)
        dist.barrier()
        with rankwise.unchecked():
            dist.all_reduce(value)
    assert value.item() == 2


def test_ranks_may_join_early_and_shard_their_optimiser(rank):
    model = DDP(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for optimizer, joined in ((plain, [model]), (plain, [model]), (sharded, [model, sharded])):
        with Join(joined):
            for _ in range(1 + 2 * rank):
                model(torch.randn(3, 2)).sum().backward()
                optimizer.step()
    rankwise.assert_replicated(model)


def test_calls_name_their_modules():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4)))
    mesh = init_device_mesh("cpu", (2,))
    for unit in (model[1][0], model):
        fully_shard(unit, mesh=mesh)
    with rankwise.calls(where=True) as located, rankwise.calls() as plain:
        model(torch.ones(1, 2)).sum().backward()
        dist.barrier()
    ends = [line.partition(" in ")[2] for line in str(located).splitlines()]
    assert ends == ["FSDPSequential", "1.0", "1.0", "1.0", "FSDPSequential", ""]
    assert " in " not in str(plain)


def test_our_own_calls_are_not_the_tests(rank):
    torch.manual_seed(0)
    reference = nn.Linear(2, 2)
    model, rows = copy.deepcopy(reference), torch.randn(4, 2)
    with rankwise.calls() as calls:
        with rankwise.compare(model, reference):
            model(rows.chunk(2)[rank]), reference(rows)
            dist.barrier()
        if rank == 0:
            rankwise.assert_replicated(model)
        else:
            rankwise.assert_replicated(reference)
    assert str(calls) == "barrier"
