"""What must neither hide a bug from `compare` nor pass for one: other steps, and masks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise
from suites.harness.numerics.test_compare import backward, differs, mine, twins

pytestmark = [
    pytest.mark.ranks(2, backend="threads"),
    pytest.mark.filterwarnings("error:rankwise.compare"),
]


def average(module):
    for parameter in module.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


def adam_steps(model, reference, rows):
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, reference)]

    def step():
        backward(model, reference, rows)
        average(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def test_the_step_of_another_rank_is_not_this_ones():
    model, reference, rows = twins()
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference))
    with rankwise.compare(model, reference):
        reference(rows).square().mean().backward()
        theirs.step()
        for part in mine(rows).chunk(2):
            (model(part).square().mean() / 2).backward()
            dist.barrier()
        average(model)
        ours.step()


def test_an_unrelated_optimiser_leaves_the_gradients_compared():
    model, reference, rows = twins()
    unrelated = torch.optim.SGD([nn.Parameter(torch.ones(()))])
    with rankwise.compare(model, reference):
        backward(model, reference, rows)
        average(model)
        unrelated.step()
    with differs(model, reference, r"step 1, backward(.|\n)*an all-reduce is missing"):
        backward(model, reference, rows)
        unrelated.step()


def test_a_block_begins_where_the_last_one_ended():
    model, reference, rows = twins()
    step = adam_steps(model, reference, rows)
    for _ in range(3):
        with rankwise.compare(model, reference):
            step()
    model[1].weight.detach().mul_(1.01)
    with differs(model, reference, r"the start, 1.weight\n\n.*1\.010+ times"):
        step()


def test_steps_between_blocks_excuse_no_wrong_weight():
    model, reference, rows = twins()
    step = adam_steps(model, reference, rows)
    with rankwise.compare(model, reference):
        step()
    step()
    model[1].weight.detach().mul_(1.01)
    with differs(model, reference, r"the start, 1.weight\n\n.*1\.010+ times"):
        step()


def test_equal_replicas_are_not_said_to_differ():
    model, reference, rows = twins()
    model[1].bias.detach().add_(0.1)
    with differs(model, reference, r"the start(.|\n)*agree with one another(.|\n)*trained before"):
        model(rows), reference(rows)


@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_a_mask_hides_no_error(rank, mask):
    class Masked(nn.Linear):
        factor = 1.0

        def forward(self, rows):
            return (self.factor * super().forward(rows)).masked_fill(torch.arange(32) > 29, mask)

    _, _, rows = twins()
    reference = Masked(6, 32)
    model = copy.deepcopy(reference)
    with rankwise.compare(model, reference):
        model(rows[rank::2]), reference(rows)
    model.factor = 1.01
    with differs(model, reference, r"step 1, forward, the model's output\n\n.*1\.010+ times"):
        model(mine(rows)), reference(rows)


def test_a_mask_hides_no_error_in_the_loss_after_it():
    _, _, rows = twins()
    reference = nn.Sequential(nn.Threshold(0, -1e9), nn.Identity())
    reference[1].register_forward_hook(lambda *call: call[2].logsumexp((0, 1)))
    model = copy.deepcopy(reference)
    model[1].register_forward_hook(lambda *call: 3 * call[2])
    with differs(model, reference, "step 1, forward, 1\n"):
        model(rows), reference(rows)


def test_optimisers_may_take_turns_as_in_a_gan():
    model, reference, rows = twins()

    def train(network, batch, reduce):
        for part in (network[3], network[:3]):
            network.zero_grad()
            network(batch).square().mean().backward()
            reduce(part)
            torch.optim.SGD(part.parameters(), lr=0.1).step()

    with pytest.warns(UserWarning, match="no optimiser applied it"):  # noqa: SIM117
        with rankwise.compare(model, reference):
            train(model, mine(rows), average)
            train(reference, rows, lambda part: None)
    with differs(model, reference, "step 1, backward, 3"):
        train(model, mine(rows), lambda part: None)
        train(reference, rows, lambda part: None)
