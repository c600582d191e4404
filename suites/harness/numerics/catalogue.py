"""Bugs that raise nothing, planted in right programs, and where each must be located.

They are of the kinds in public reports, and in the TTrace and TrainCheck papers: a collective that
is missing, repeated or in the wrong group, a wrong scale, the wrong data, and a wrong update.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from suites.harness.numerics.programs import Plan
from suites.harness.numerics.transformer import Shape, SumBackward, SumForward, loss_of

DATA = Plan()
TENSOR = Plan(mesh=(1, 1, 2))
BOTH = Plan(mesh=(1, 2, 2))


@dataclass(frozen=True)
class Bug:
    plant: Callable
    plan: Plan
    place: str  # a pattern for the end of the report's first line
    cause: str  # and one for the words that name the bug


BUGS = {}


def bug(plan, place, cause):
    def add(plant):
        BUGS[plant.__name__] = Bug(plant, plan, place, cause)

    return add


def last_block(program):
    return program.inner.blocks["1"]


def leave_out_the_all_reduce(layer):
    layer.forward = lambda x: F.linear(x, layer.weight, layer.bias)


def gather_features(x, group):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.detach().contiguous(), group=group)
    return parts


# Forward


@bug(
    TENSOR,
    r"step 1, forward, blocks\.1",
    r"blocks\.1\.down left addends of a sum on ranks 0-1, and blocks\.1 is the first",
)
def all_reduce_is_missing(program):
    down = last_block(program).down
    down.forward = lambda x: F.linear(x, down.weight, down.bias / 2)


@bug(BOTH, r"step 1, forward, blocks\.1\.down", "but for a term, such as a bias, that each rank")
def all_reduce_is_missing_before_a_bias(program):
    leave_out_the_all_reduce(last_block(program).down)


@bug(
    TENSOR,
    r"step 1, forward, blocks\.1\.down",
    "each hold all of it, and they agree with one another",
)
def bias_is_added_before_the_all_reduce(program):
    down = last_block(program).down
    down.forward = lambda x: SumForward.apply(F.linear(x, down.weight, down.bias), down.group)


@bug(
    TENSOR,
    r"step 1, forward, blocks\.1\.attention\.out",
    r"0\.50 times the reference \(one over the number of ranks\)",
)
def all_reduce_takes_the_mean(program):
    last_block(program).attention.out.register_forward_hook(lambda *call: call[2] / 2)


@bug(TENSOR, r"step 1, forward, blocks\.1\.attention", r"2\.00 times the reference \(the number")
def all_reduce_is_made_twice(program):
    last_block(program).attention.register_forward_hook(
        lambda *call: SumForward.apply(call[2], program.tensor_group)
    )


@bug(BOTH, r"step 1, forward, blocks\.1\.down", "ranks 0-3 hold its rows")
def all_reduce_is_in_the_wrong_group(program):
    last_block(program).down.group = program.data_group


@bug(TENSOR, r"step 1, forward, blocks\.1\.norm2", "the reference's values in another order")
def all_gather_is_joined_backwards(program):
    def gathered(module, inputs, output):
        mine = output.chunk(2, -1)[dist.get_rank()]
        return torch.cat(gather_features(mine, program.tensor_group)[::-1], -1)

    last_block(program).norm2.register_forward_hook(gathered)


@bug(DATA, r"step 1, forward, embed", "no rank has the other 50% of it")
def every_rank_reads_the_same_rows(program):
    program.copy = 0


@bug(DATA, r"step 1, forward, position", "differs only on rank 1")
def positions_are_shifted_on_one_rank(program):
    shift = dist.get_rank()
    program.inner.position.register_forward_pre_hook(lambda _, inputs: inputs[0].roll(shift))


@bug(BOTH, r"step 1, forward, blocks\.1\.up", "with 1 inf on rank 3")
def an_activation_overflows(program):
    def overflow(module, inputs, output):
        output[0, 0, 0] += torch.inf if dist.get_rank() == 3 else 0

    last_block(program).up.register_forward_hook(overflow)


@bug(DATA, r"step 1, forward, blocks\.1\.act", "as by dropout, which is the likely cause")
def dropout_is_left_on(program):
    last_block(program).act = nn.Sequential(nn.GELU(), nn.Dropout(0.2))


# Parameters


@bug(TENSOR, r"the start, blocks\.1\.up\.weight", "no rank has the other 50% of it")
def every_rank_loads_the_first_shard(program):
    dist.broadcast(last_block(program).up.weight.data, 0)


@bug(DATA, r"the start, blocks\.1\.down\.weight", "differs only on rank 1")
def a_replica_has_a_seed_of_its_own(program):
    if dist.get_rank():
        nn.init.normal_(last_block(program).down.weight, std=0.1)


@bug(
    Plan(mesh=(1, 1, 2), shape=Shape(fused=True)),
    r"step 1, forward, blocks\.1\.attention\.out",
    "they agree with one another",
)
def a_fused_projection_is_cut_as_one(program):
    whole, cut = program.reference.blocks["1"].attention.qkv, last_block(program).attention.qkv
    cut.weight.data = whole.weight.data.chunk(2)[dist.get_rank()].clone()
    cut.bias.data = whole.bias.data.chunk(2)[dist.get_rank()].clone()


# Backward


@bug(
    BOTH,
    r"step 1, backward, blocks\.1\.norm2\.(weight|bias)\.grad",
    "whose sum would be the reference: an all-reduce is missing",
)
def all_reduce_is_missing_in_backward(program):
    leave_out_the_all_reduce(last_block(program).up)


@bug(
    TENSOR,
    r"step 1, backward, blocks\.1\.down\.weight\.grad",
    r"hold its columns, and together they are 2\.00 times the reference \(the number of ranks\)",
)
def all_reduce_sums_in_backward_too(program):
    down = last_block(program).down

    def forward(x):
        total = SumForward.apply(F.linear(x, down.weight), down.group)
        return SumBackward.apply(total, down.group) + down.bias

    down.forward = forward


@bug(DATA, r"step 1, backward, blocks\.1\.up\.weight\.grad", "whose mean would be the reference")
def one_gradient_is_not_averaged(program):
    average, forgotten = program.average, last_block(program).up.weight
    program.average = lambda parameter: parameter is forgotten or average(parameter)


@bug(DATA, r"step 1, backward, head\.weight\.grad", r"2\.00 times the reference \(the number")
def gradients_are_summed(program):
    program.average = lambda parameter: dist.all_reduce(parameter.grad)


@bug(Plan(data="ddp"), r"step 1, backward, head\.weight\.grad", "whose mean would be the reference")
def forward_goes_round_ddp(program):
    backward = program.backward
    program.backward = lambda model, *rest: backward(getattr(model, "module", model), *rest)


@bug(
    Plan(data="fsdp2", micro_batches=(3, 1)),
    r"step 1, backward, head\.weight\.grad",
    r"3\.00 times the reference(.|\n)*a wrong scale of the loss",
)
def accumulated_losses_are_not_divided(program):
    def backward(model, rows, micro_batches):
        for tokens in rows.chunk(micro_batches):
            loss_of(model(tokens), tokens).backward()

    program.backward = backward


@bug(Plan(data="ddp", rows=4), r"step 1, backward, head\.weight\.grad", "a mean of each one's mean")
def uneven_batches_count_alike(program):
    program.my_rows = lambda batch: batch.split([2, 6])[program.copy]


@bug(
    Plan(shape=Shape(tied=True)),
    r"step 1, backward, embed\.weight\.grad",
    "in 2 tensors that the reference ties, with different values, whose sum would be the reference",
)
def tied_weights_come_apart(program):
    program.inner.head.weight = nn.Parameter(program.inner.head.weight.detach().clone())


@bug(
    Plan(data="shardwise mesh"), r"step 1, backward, blocks\.1\.up\.bias\.grad", "None on ranks 0-1"
)
def a_parameter_is_frozen_by_mistake(program):
    last_block(program).up.bias.requires_grad_(False)


@bug(Plan(data="shardwise"), r"step 1, backward, head\.weight\.grad", "times")
def each_rank_clips_by_its_own_norm(program):
    def update(model, optimizer):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    program.update = update


@bug(
    DATA, r"step 1, backward, head\.weight\.grad", r"blocks\.1\.up\.weight\.grad differs in another"
)
def clipping_spreads_one_wrong_gradient(program):
    last_block(program).up.weight.register_hook(lambda gradient: 20 * gradient)

    def update(model, optimizer):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    program.update = update


@bug(
    Plan(reentrant=False),
    r"step 1, backward, blocks\.1\.down\.weight\.grad",
    r"1\.50 times the reference",
)
def recomputation_differs_from_the_forward(program):
    scales = iter([1.0, 1.5])
    last_block(program).act.register_forward_hook(lambda *call: call[2] * next(scales))


# Updates


@bug(Plan(steps=2), r"step 2, backward, blocks\.1\.up\.weight\.grad", "they agree with one another")
def one_gradient_is_never_zeroed(program):
    kept = last_block(program).up.weight

    def update(model, optimizer):
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad = parameter.grad if parameter is kept else None

    program.update = update


@bug(
    Plan(data="fsdp2", optimizer="adamw"),
    r"step 1, update, blocks\.1\.up\.weight",
    "its gradient agreed, so look at the optimiser",
)
def the_optimiser_lacks_a_parameter(program):
    def make_optimizer(model):
        lacking = last_block(program).up.weight
        return torch.optim.AdamW([p for p in model.parameters() if p is not lacking], lr=0.02)

    program.make_optimizer = make_optimizer


@bug(DATA, r"step 1, update, blocks\.1\.down\.bias", "differs only on rank 1")
def one_rank_has_another_learning_rate(program):
    def make_optimizer(model):
        special = last_block(program).down.bias
        groups = [{"params": [p for p in model.parameters() if p is not special]}]
        groups += [{"params": [special], "lr": 1.0 + dist.get_rank()}] * (model is program.model)
        return torch.optim.SGD(groups, lr=1.0)

    program.make_optimizer = make_optimizer
