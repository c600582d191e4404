"""A kill or an error at any point of `save` leaves the old checkpoint or the new one.

Every point costs fresh ranks. So the default run kills rank 0, which commits, on threads. With
RANKWISE_SOAK set, both faults are tried on both ranks, on gloo too.
"""

import os

import pytest
import torch
import torch.distributed.checkpoint  # once, and not in each fresh rank
from torch import nn

import rankwise
import shardwise as sw
from suites.runtime.params.twins import line

SOAK = bool(os.environ.get("RANKWISE_SOAK"))


def state_at(step):
    """A model and an optimiser whose every value is `step`, so that a mixture shows."""
    model = sw.shard_module(nn.Linear(2, 2, bias=False), mesh=line())
    optimizer = torch.optim.SGD(model.parameters(), lr=step, momentum=0.9)
    nn.init.constant_(model.weight, step)
    optimizer.state[model.weight]["momentum_buffer"] = model.weight.detach().clone()
    return model, optimizer


def step_in(folder):
    model, optimizer = state_at(0)
    sw.load(folder, model, optimizer)
    step = optimizer.param_groups[0]["lr"]
    for values in (model.weight, optimizer.state[model.weight]["momentum_buffer"]):
        assert values.tolist() == [[step] * 2] * 2
    return step


@pytest.mark.ranks(2, only=True, backend=["threads", "gloo"] if SOAK else "threads")
@pytest.mark.parametrize("fault", ["kill", "error"] if SOAK else ["kill"])
def test_an_interrupted_save_leaves_one_whole_checkpoint(fault, shared_tmp_path, rank_attempt):
    if rank_attempt == 0:
        sw.save(shared_tmp_path, *state_at(1))
        newer = state_at(2)
        with rankwise.inject(fault, rank=None if SOAK else 0):
            sw.save(shared_tmp_path, *newer)
        assert step_in(shared_tmp_path) == 2
    else:
        assert step_in(shared_tmp_path) in (1, 2)
    sw.save(shared_tmp_path, *state_at(3))
    assert len(list(shared_tmp_path.iterdir())) == 2, "the next save must remove what was left"
