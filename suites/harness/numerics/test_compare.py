"""What `compare` sees through, what it refuses, and what it says that it left out."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleLoopedBFS
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import rankwise
import shardwise as sw
from suites.harness.numerics.transformer import Shape, Transformer, loss_of

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("error:rankwise.compare")]


def twins(device="cpu"):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
    return copy.deepcopy(reference).to(device), reference.to(device), torch.randn(8, 6).to(device)


def mine(rows):
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def backward(model, reference, rows):
    model(mine(rows)).square().mean().backward()
    reference(rows).square().mean().backward()


@contextmanager
def differs(model, reference, place, **options):
    with pytest.raises(AssertionError, match=f"the reference at {place}") as failure:  # noqa: SIM117
        with rankwise.compare(model, reference, **options):
            yield failure


def double_the_output(module):
    return module.register_forward_hook(lambda *call: 2 * call[2])


def test_the_report_is_whole(rank_device):
    model, reference, rows = twins(rank_device)
    for unit in (model[1], model):
        sw.shard_module(unit)
    reference[1].weight.register_hook(lambda gradient: gradient / 2)
    with differs(model, reference, "") as failure:
        backward(model, reference, rows)
    assert str(failure.value).splitlines() == [
        "the model first differs from the reference at step 1, backward, 1.weight.grad",
        "",
        "  ranks 0-1 hold its rows, and together they are 2.00 times the reference (the number of ranks)",
        "  relative error 1.0, allowed 2.5e-05 for float32",
        "  last agreed: step 1, backward, 1.bias.grad",
    ]


def test_it_sees_through_wrappers():
    model, reference, rows = twins()
    inner = model[1]
    model[1] = checkpoint_wrapper(inner)
    model = DDP(torch.compile(model, backend="eager", fullgraph=True))
    with pytest.warns(UserWarning, match="compiled modules ran eagerly"):  # noqa: SIM117
        with rankwise.compare(model, reference):
            backward(model, reference, rows)
    double_the_output(inner)
    with differs(model, reference, "step 1, forward, 1\n"):
        backward(model, reference, rows)


def test_flat_parameters_are_compared_if_they_keep_their_names():
    model, reference, rows = twins()
    cpu = torch.device("cpu")
    named = FullyShardedDataParallel(copy.deepcopy(model), device_id=cpu, use_orig_params=True)
    with rankwise.compare(named, reference):
        backward(named, reference, rows)

    flat = FullyShardedDataParallel(model, device_id=cpu)
    with pytest.warns(UserWarning, match="_flat_param: the reference has no parameter"):  # noqa: SIM117
        with rankwise.compare(flat, reference):
            backward(flat, reference, rows)


@pytest.mark.parametrize("stages_a_rank", [1, 2])
def test_a_pipeline_with_micro_batches(rank, stages_a_rank):
    count = 2 * stages_a_rank
    torch.manual_seed(0)
    reference = Transformer(Shape(layers=count, heads=1))
    tokens = torch.randint(37, (8, 6))
    modules, stages = [], []
    for index in range(rank, count, 2):
        module = copy.deepcopy(reference)
        module.blocks = nn.ModuleDict({str(index): module.blocks[str(index)]})
        if index > 0:
            module.embed = module.position = None
        if index < count - 1:
            module.norm = module.head = None
        modules.append(module)
        stages.append(PipelineStage(module, index, count, torch.device("cpu")))
    if stages_a_rank == 1:
        schedule = Schedule1F1B(stages[0], 4, loss_fn=loss_of)
    else:
        schedule = ScheduleLoopedBFS(stages, 4, loss_fn=loss_of)

    def step():
        schedule.step(tokens) if rank == 0 else schedule.step(target=tokens)
        loss_of(reference(tokens), tokens).backward()

    with rankwise.compare(modules, reference):
        step()
    if rank == 1:
        double_the_output(modules[-1])
    with differs(modules, reference, "step 1, forward, the model's output\n\n  rank 1 holds"):
        step()


def test_sequence_parallel_gradients_are_pending_sums():
    model, reference, rows = twins()
    styles = {
        "0": SequenceParallel(sequence_dim=0),
        "1": ColwiseParallel(input_layouts=Shard(0)),
        "3": RowwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, init_device_mesh("cpu", (2,)), styles)
    with rankwise.compare(model, reference):
        backward(model, reference, rows)
    model[0].weight.register_hook(lambda gradient: 3 * gradient)
    model.zero_grad(), reference.zero_grad()
    with differs(model, reference, r"step 1, backward, 0.weight.grad\n\n.* pending sum.* 3.00"):
        backward(model, reference, rows)


def test_sharded_tensors_say_their_layout():
    model, reference, rows = twins()
    mesh = init_device_mesh("cpu", (2,))
    for layer, dim in ((model[1], 0), (model[3], 1)):
        layer.weight = nn.Parameter(sw.distribute(layer.weight.detach(), mesh, [sw.Shard(dim)]))

    def run():
        model(rows).full_tensor().square().mean().backward()
        reference(rows).square().mean().backward()

    with rankwise.compare(model, reference):
        run()
    model[3].weight.detach().to_local().mul_(1 + dist.get_rank())
    with differs(
        model, reference, "the start, 3.weight\n\n  ranks 0-1 hold its columns.*on rank 1"
    ):
        run()


def test_training_may_begin_before_a_block_and_go_on_in_another():
    model, reference, rows = twins()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.01) for each in (model, reference)]

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            backward(model, reference, rows)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(3):
        step()
    for _ in range(2):
        with rankwise.compare(model, reference):
            step()
    with rankwise.compare(model, reference):
        step()
        with torch.no_grad():
            model(rows), reference(rows)


def test_steps_are_counted_through_closures_and_master_weights():
    model, reference, rows = twins()
    model = DDP(model)
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    ours, theirs = torch.optim.Adam(masters), torch.optim.Adam(reference.parameters())

    def train(copied):
        for _ in range(2):
            model.zero_grad()
            model(mine(rows)).square().mean().backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad
            ours.step()
            for master, parameter in zip(masters[:copied], model.parameters(), strict=False):
                parameter.data.copy_(master)
        for _ in range(2):
            theirs.zero_grad()
            theirs.step(lambda: reference(rows).square().mean().backward())

    with pytest.warns(UserWarning, match="gradients: the optimiser steps other tensors"):  # noqa: SIM117
        with rankwise.compare(model, reference):
            train(copied=6)
    with differs(model, reference, "step 1, update, 3.bias"):
        train(copied=5)


def test_the_tolerance_follows_a_dtype_that_only_a_collective_had():
    model, reference, rows = twins()
    model = DDP(model)
    model.register_comm_hook(None, fp16_compress_hook)
    with rankwise.compare(model, reference):
        backward(model, reference, rows)
    with differs(model, reference, r"step 1, backward(.|\n)*allowed 1e-06 by rtol", rtol=1e-6):
        backward(model, reference, rows)


class Classifier(nn.Linear):
    def forward(self, rows, labels):
        return nn.functional.cross_entropy(super().forward(rows), labels)


class WithLossModule(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, rows, labels):
        return self.criterion(super().forward(rows), labels)


@pytest.mark.parametrize(
    ("kind", "place"), [(Classifier, "the model's output"), (WithLossModule, "criterion")]
)
def test_a_loss_may_be_weighed_outside_the_model(rank, kind, place):
    _, _, rows = twins()
    reference, labels = kind(6, 5), torch.tensor([0, -100, -100, -100, 1, 2, 3, 4])
    model = DDP(copy.deepcopy(reference))

    def run(weight):
        (weight * model(mine(rows), mine(labels))).backward()
        reference(rows, labels).backward()

    with rankwise.compare(model, reference):
        run(weight=2 * [1, 4][rank] / 5)
    with differs(model, reference, rf"step 1, forward, {place}(.|\n)*mean over tokens"):
        run(weight=1)


@pytest.mark.parametrize(("padded", "trains"), [(False, False), (True, True)])
def test_the_reference_may_take_its_loss_in_uneven_micro_batches(padded, trains):
    _, _, rows = twins()
    reference, labels = Classifier(6, 5), torch.tensor([0, 4, 2, 3, 1, 2, 3, 4])
    model = DDP(copy.deepcopy(reference))
    if padded:
        labels[1] = -100

    def run(module, rows, own_labels, sizes, scale):
        for some, their_labels in zip(rows.split(sizes), own_labels.split(sizes), strict=True):
            loss = module(some, their_labels)
            if trains:
                (loss * scale * (their_labels >= 0).sum() / (labels >= 0).sum()).backward()

    def run_both():
        run(model, mine(rows), mine(labels), [2, 2], scale=2)
        run(reference, rows, labels, [5, 2, 1], scale=1)

    with torch.set_grad_enabled(trains):
        with rankwise.compare(model, reference):
            run_both()
        model.module.register_forward_hook(lambda *call: 1.01 * call[2])
        with differs(model, reference, "step 1, forward, the model's output"):
            run_both()


@pytest.mark.parametrize("shape", [(), (3,), (32,)])
def test_the_ranks_losses_may_be_any_distance_apart(shape):
    class Loss(nn.Linear):
        def forward(self, rows):
            return super().forward(rows).square().mean().expand(shape)

    torch.manual_seed(0)
    reference = Loss(6, 5, bias=False)
    model, row = DDP(copy.deepcopy(reference)), torch.randn(6)
    for power in range(8, 24):
        rows = torch.stack([row, row * (1 + 2**-power)])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore" if shape else "error", "(?s).*only once added up")
            with rankwise.compare(model, reference):
                model(mine(rows)).sum().backward()
                reference(rows).sum().backward()


def test_a_loss_may_be_cast_outside_the_model():
    model, reference, rows = (each.double() for each in twins())
    model = DDP(model)
    with rankwise.compare(model, reference):
        model(mine(rows)).float().exp().mean().backward()
        reference(rows).exp().mean().backward()


@pytest.mark.ranks(2, backend="threads")
def test_gradients_may_vanish_near_a_minimum():
    _, _, rows = twins()
    reference = nn.Linear(6, 1)
    model = DDP(copy.deepcopy(reference))
    with rankwise.compare(model, reference):
        for each, batch in ((model, mine(rows)), (reference, rows)):
            optimizer = torch.optim.SGD(each.parameters(), lr=0.2, momentum=0.5)
            for _ in range(40):
                optimizer.zero_grad()
                (each(batch) - 1).square().mean().backward()
                optimizer.step()


def test_replicas_are_held_closer_than_the_dtype_allows(rank):
    model, reference, rows = twins()
    model, reference, rows = model.bfloat16(), reference.bfloat16(), rows.bfloat16()
    model[1].register_forward_hook(lambda *call: call[2] * (1.015 if rank else 0.985))
    with differs(model, reference, "step 1, forward, 1\n\n.*the replica on rank 1 differs"):
        model(rows), reference(rows)


def test_a_reference_may_follow_the_rank_only_in_forward():
    model, reference, rows = twins()
    with rankwise.compare(model, reference):
        model(mine(rows)), reference(mine(rows))
    with differs(model, reference, r"step 1, backward(.|\n)*the reference itself differs"):
        for each in (model, reference):
            each(mine(rows)).sum().backward()


def test_it_never_passes_by_comparing_nothing(rank):
    model, reference, rows = twins()
    with pytest.raises(RuntimeError, match="the model was not called on rank 1"):  # noqa: SIM117
        with rankwise.compare(model, reference):
            reference(rows), rank or model(rows)
    with pytest.raises(RuntimeError, match="the reference was not called on ranks 0-1"):  # noqa: SIM117
        with rankwise.compare(model, reference):
            model(rows)
    with pytest.raises(AssertionError, match="the model began 2 steps, and the reference 1"):  # noqa: SIM117
        with rankwise.compare(model, reference):
            reference(rows), model(rows)
            torch.optim.SGD(model.parameters()).step()
            model(rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rankwise.compare(model, reference)
    assert "never entered" in str(caught[0].message)

    for arguments, error, words in [
        ((nn.ModuleDict({"net": model}), reference), ValueError, "share no names"),
        ((DDP(reference), reference), ValueError, "share parameters"),
        ((model, reference.state_dict()), TypeError, "as the reference. Pass an nn.Module"),
        ((model, reference, -1), ValueError, "rtol=-1"),
    ]:
        with pytest.raises(error, match=words), rankwise.compare(*arguments):
            pass

    model.register_forward_hook(lambda *call: call[2].repeat(1, 2))
    with differs(
        model, reference, r"step 1, forward, the model's output\n\n  its shape is \[8, 12"
    ):
        model(rows), reference(rows)


def test_it_leaves_the_test_as_it_was(rank):
    model, reference, rows = twins()
    state, message = torch.get_rng_state(), torch.tensor([rank])
    pending = dist.irecv(message, 0) if rank else None
    with rankwise.compare(model, reference), torch.device("meta"):
        model(mine(rows)), reference(rows)
        assert copy.deepcopy(model)(rows).shape == rows.shape
    pending.wait() if rank else dist.send(message, 1)
    assert message.item() == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
