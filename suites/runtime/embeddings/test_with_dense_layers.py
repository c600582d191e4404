"""Sharded embeddings inside a model that `shard_module` shards, and its checkpoints."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import rankwise
import shardwise as sw
from suites.runtime.devices import gpu
from suites.runtime.embeddings.programs import (
    MIXED_PLAN,
    SHARDINGS,
    loss_of,
    mixed_batch,
    mixed_model,
)


class Recommender(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags
        self.top = nn.Linear(15, 3).double()
        self.scale = nn.Parameter(torch.ones(3).double())

    def forward(self, batch):
        return (self.scale * self.top(torch.cat(list(self.bags(batch).values()), 1))).sin().sum()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("sparse", [True, False])
def test_a_sharded_parent_trains_and_clips_like_the_unsharded_model(sparse, rank, world_size):
    torch.manual_seed(0)
    plain = Recommender(mixed_model(sparse=False))  # torch clips dense gradients only
    model = copy.deepcopy(plain)
    model.bags = sw.shard_embeddings(mixed_model(sparse=sparse), MIXED_PLAN, device=gpu())
    sw.shard_module(model.top, device=gpu())
    sw.shard_module(model, device=gpu())
    optimisers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (plain, model)]
    for step in range(3):
        batches = [mixed_batch(100 * step + r) for r in range(world_size)]
        (sum(map(plain, batches)) / world_size).backward()
        model(batches[rank]).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert_close(sw.clip_grad_norm_(model, 0.5).cpu(), norm)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    assert_close(sw.full_state_dict(model), plain.state_dict())


@pytest.mark.ranks(3)
def test_a_full_state_dict_loads_under_each_plan(rank):
    bags = mixed_model()
    for sharding in SHARDINGS:
        trained = sw.shard_embeddings(
            mixed_model("meta"), dict.fromkeys(SHARDINGS, sharding), device=gpu()
        )
        sw.load_full_state_dict(trained, bags.state_dict())
        assert_close(trained(mixed_batch(rank)), bags(mixed_batch(rank)), check_device=False)


@pytest.mark.ranks(2)
def test_a_copy_and_assigned_state_are_still_known_to_be_shards():
    bags = mixed_model()
    trained = sw.shard_embeddings(bags, MIXED_PLAN, device=gpu())
    copied = copy.deepcopy(trained)
    nn.Sequential(trained).load_state_dict(nn.Sequential(copied).state_dict(), assign=True)
    for model in (trained, copied):
        assert_close(sw.full_state_dict(model), bags.state_dict())


def with_optimiser(model, name):
    if name == "SparseAdam":
        model.processors.requires_grad_(False)
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, getattr(torch.optim, name)(learned, lr=0.1)


def take_step(model, optimiser, seed):
    """Every rank has the same batch, so the mean loss does not depend on their number."""
    optimiser.zero_grad()
    loss_of(model(mixed_batch(seed))).backward()
    optimiser.step()


def train_and_save(folder, name):
    model, optimiser = with_optimiser(sw.shard_embeddings(mixed_model(), MIXED_PLAN), name)
    take_step(model, optimiser, seed=0)
    dcp.save(sw.sharded_state_dict(model, optimiser), checkpoint_id=folder)


def load_and_train(folder, name):
    plan = dict(zip(SHARDINGS, SHARDINGS[1:] + SHARDINGS[:1], strict=True))
    model, optimiser = with_optimiser(sw.shard_embeddings(mixed_model("meta"), plan), name)
    state = sw.sharded_state_dict(model, optimiser)
    dcp.load(state, checkpoint_id=folder)
    sw.load_sharded_state_dict(model, state, optimiser)
    take_step(model, optimiser, seed=1)
    return sw.full_state_dict(model)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch's own optimisers
@pytest.mark.parametrize(
    ("name", "before", "after"), [("Adagrad", 2, 3), ("SparseAdam", 4, 1), ("SparseAdam", 1, 4)]
)
def test_a_checkpoint_resumes_under_another_plan_and_rank_count(name, before, after, tmp_path):
    bags, optimiser = with_optimiser(mixed_model(), name)
    for seed in (0, 1):
        take_step(bags, optimiser, seed)
    rankwise.run(train_and_save, tmp_path, name, ranks=before)
    resumed = rankwise.run(load_and_train, tmp_path, name, ranks=after)
    assert_close(resumed, [bags.state_dict()] * after)
