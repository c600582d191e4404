"""Programs that only `--rank-strict` fails, and reports that name an earlier call."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import rankwise


def log(value):
    dist.all_reduce(torch.tensor(value))


def log_different_keys(rank):
    if rank == 0:
        log(1.0)  # cats
    else:
        log(3.0)  # dogs


@pytest.mark.ranks(3)
def test_crossed_lines(rank):
    log_different_keys(rank)


@pytest.mark.ranks(2, check=True)
def test_the_marker_outranks_the_option(rank):
    log_different_keys(rank)


class TestCase(rankwise.RankTestCase):
    def test_follows_the_option(self):
        log_different_keys(self.rank)


class Experts(nn.ModuleDict):
    def forward(self, rows, expert):
        return self[expert](rows)


@pytest.mark.ranks(2)
def test_crossed_modules(rank):
    model = Experts({"left": nn.Linear(4, 4), "right": nn.Linear(4, 4)})
    mesh = init_device_mesh("cpu", (2,))
    for unit in (model.left, model.right, model):
        fully_shard(unit, mesh=mesh)
    model(torch.ones(2, 4), ["left", "right"][rank])


@pytest.mark.ranks(2)
def test_forward_goes_round_ddp():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for net in (model, model.module):
        net(torch.randn(2, 4)).square().sum().backward()
        optimizer.step()


@pytest.mark.ranks(3)
def test_a_replicated_dtensor_drifts(rank):
    mesh = init_device_mesh("cpu", (3,))
    weight = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate()]))
    weight.sum().backward()
    torch.optim.SGD([weight], lr=0.75 if rank == 1 else 0.5).step()


@pytest.mark.ranks(2, check=True)
def test_a_skipped_call_is_found_late(rank):
    loss, norm = torch.ones(1), torch.ones(1)
    for step in range(5):
        if not (rank == 1 and step == 1):
            dist.all_reduce(norm)
        dist.all_reduce(loss)


@pytest.mark.ranks(2)
def test_a_rank_raises_inside_compare(rank):
    reference = nn.Linear(2, 2)
    with rankwise.compare(model := copy.deepcopy(reference), reference):
        model(torch.ones(2 + rank)), reference(torch.ones(2))


@pytest.mark.ranks(2)
def test_a_rank_leaves_out_assert_replicated(rank):
    if rank == 0:
        rankwise.assert_replicated(1)
