"""`shard_embeddings` trains as the unsharded model does on the mean of the ranks' losses."""

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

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

pytestmark = pytest.mark.ranks(1, 3)

OPTIMISERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.1}),
    "sparse_adam": (torch.optim.SparseAdam, {"lr": 0.1}),
    "adamw": (torch.optim.AdamW, {"lr": 0.1, "weight_decay": 0.1}),
}


def train_both(bags, trained, make_optimiser, group=None, steps=3):
    """Batches differ in size from rank to rank, and some are empty."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    optimisers = [make_optimiser(model) for model in (bags, trained)]
    for step in range(steps):
        batches = [mixed_batch(100 * step + r, samples=(r + step + 3) % 5) for r in range(ranks)]
        losses = [loss_of(bags(batch)) for batch in batches]
        (sum(losses) / ranks).backward()
        loss = loss_of(trained(batches[rank]))
        loss.backward()
        assert_close(loss.cpu(), losses[rank])
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    assert_close(sw.full_state_dict(trained), bags.state_dict())


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch's own optimisers
@pytest.mark.parametrize("name", OPTIMISERS)
def test_optimisers_take_the_same_steps(name):
    kind, options = OPTIMISERS[name]
    bags = mixed_model(sparse=name != "adamw")
    bags.processors.requires_grad_(name != "sparse_adam")
    train_both(
        bags,
        sw.shard_embeddings(bags, MIXED_PLAN, device=gpu()),
        lambda model: kind([p for p in model.parameters() if p.requires_grad], **options),
    )


@pytest.mark.ranks(2, device="accelerator")
def test_shards_and_outputs_are_on_the_device_and_batches_need_not_be(rank_device):
    bags = mixed_model()
    trained = sw.shard_embeddings(bags, MIXED_PLAN, device=rank_device)
    tensors = [*trained.state_dict().values(), *trained(mixed_batch(0)).values()]
    assert {tensor.device.type for tensor in tensors} == {rank_device.type}
    train_both(bags, trained, sgd)


@pytest.mark.ranks(4)
def test_each_group_trains_its_own_model(rank, world_size):
    members = [list(range(parity, world_size, 2)) for parity in range(min(2, world_size))]
    group = [dist.new_group(ranks) for ranks in members][rank % 2]
    bags = mixed_model()
    bags.tables.row_wise.weight.detach().add_(rank % 2)
    train_both(bags, sw.shard_embeddings(bags, MIXED_PLAN, group=group, device=gpu()), sgd, group)


def test_ranks_start_from_rank_0s_values_and_leave_the_original_alone(rank):
    bags = mixed_model()
    for tensor in bags.state_dict().values():
        tensor.add_(rank)
    before = {key: tensor.clone() for key, tensor in bags.state_dict().items()}
    trained = sw.shard_embeddings(bags, MIXED_PLAN, device=gpu())
    assert_close(trained(mixed_batch(rank)), mixed_model()(mixed_batch(rank)), check_device=False)
    for tensor in trained.state_dict().values():
        tensor.zero_()
    assert_close(bags.state_dict(), before)


def test_gradients_add_up_over_calls_and_backward_passes(rank, world_size):
    def accumulate(model, rank, scale):
        first, second = model(mixed_batch(rank)), model(mixed_batch(rank + 50))
        first["table_wise_ids"].relu_()  # outputs may be written to
        loss = scale * (loss_of(first) + 2 * loss_of(second))
        loss.backward(retain_graph=True)
        loss.backward()

    bags = mixed_model()
    trained = sw.shard_embeddings(bags, MIXED_PLAN, device=gpu())
    accumulate(trained, rank, 1)
    for other in range(world_size):
        accumulate(bags, other, 1 / world_size)
    for model in (bags, trained):
        sgd(model).step()
    assert_close(sw.full_state_dict(trained), bags.state_dict())


class LearnedPerId(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = nn.Embedding.from_pretrained(torch.ones(11, 1), freeze=False, sparse=True)

    def forward(self, ids, positions):
        return self.factors(ids).squeeze(1)


def test_a_processor_on_two_features_trains_as_one_and_may_have_sparse_gradients(rank):
    bags = mixed_model()
    bags.processors.row_wise_ids = bags.processors.table_wise_ids = LearnedPerId().double()
    trained = sw.shard_embeddings(bags, MIXED_PLAN, device=gpu())
    train_both(bags, trained, sgd)
    loss_of(trained(mixed_batch(rank))).backward()
    assert trained.processors.table_wise_ids.factors.weight.grad.is_sparse


def test_each_table_keeps_its_dtype(rank, world_size):
    dtypes = dict(zip(SHARDINGS, [torch.bfloat16, torch.float64, torch.float16], strict=True))
    tables = [sw.Table(name, rows=11, dim=5, features=[f"{name}_ids"]) for name in SHARDINGS]
    bags = sw.EmbeddingBags(tables)
    for name, dtype in dtypes.items():  # small integers, which every dtype adds exactly
        bags.tables[name].weight = nn.Parameter(torch.arange(55).view(11, 5).to(dtype))
    trained = sw.shard_embeddings(bags, MIXED_PLAN, device=gpu())
    pooled = trained(mixed_batch(rank))
    assert_close(pooled, bags(mixed_batch(rank)), rtol=0, atol=0, check_device=False)
    loss_of(pooled).backward()
    assert {name: trained.tables[name].weight.grad.dtype for name in dtypes} == dtypes


def test_evaluation_records_no_graph(rank):
    bags = mixed_model()
    trained = sw.shard_embeddings(bags, MIXED_PLAN, device=gpu()).eval()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            pooled = trained(mixed_batch(rank))
        assert_close(pooled, bags(mixed_batch(rank)), check_device=False)
        assert not any(output.requires_grad for output in pooled.values())


@pytest.mark.ranks(1, 2, 4)
def test_a_row_wise_mean_divides_by_the_whole_bag():
    bags = sw.EmbeddingBags([sw.Table("t", rows=4, dim=1, features=["f"], pooling="mean")])
    bags.load_state_dict({"tables.t.weight": torch.arange(4.0).view(4, 1)})
    trained = sw.shard_embeddings(bags, {"t": "row_wise"}, device=gpu())
    assert trained(sw.JaggedBatch(["f"], torch.tensor([1, 3]), torch.tensor([2])))["f"].item() == 2


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_no_samples_no_ids_and_ranks_that_hold_nothing(sharding):
    table = sw.Table("t", rows=1, dim=2, features=["f"], pooling="mean")
    bags = sw.EmbeddingBags([table], processors={"f": sw.PositionWeights(2)})
    trained = sw.shard_embeddings(bags, {"t": sharding}, device=gpu())
    for lengths in ([], [0, 0]):
        pooled = trained(sw.JaggedBatch(["f"], torch.tensor([]), torch.tensor(lengths)))["f"]
        assert_close(pooled, torch.zeros(len(lengths), 2), check_device=False)
        pooled.sum().backward()
        assert not any(p.grad.to_dense().any() for p in trained.parameters())


@pytest.mark.ranks(2)
def test_the_number_of_collectives_does_not_depend_on_the_tables():
    def collectives(count, processed):
        names = [f"t{index}" for index in range(count)]
        tables = [sw.Table(name, rows=4, dim=2, features=[name]) for name in names]
        processors = {name: sw.PositionWeights(2) for name in names if processed}
        plan = {name: SHARDINGS[index % 3] for index, name in enumerate(names)}
        trained = sw.shard_embeddings(sw.EmbeddingBags(tables, processors), plan, device=gpu())
        batch = sw.JaggedBatch(names, torch.arange(2 * count) % 4, torch.full((count,), 2))
        with rankwise.calls() as calls:
            loss_of(trained(batch)).backward()
        return [line.split()[0].removesuffix("_single") for line in str(calls).splitlines()]

    assert collectives(1, False) == collectives(12, False) == ["all_to_all"] * 4
    assert collectives(1, True) == collectives(12, True) == ["all_to_all"] * 6 + ["all_reduce"]


@pytest.mark.ranks(2, only=True)
def test_the_plan_shows_in_the_models_repr():
    tables = [sw.Table(f"t{rows}", rows=rows, dim=2, features=[f"f{rows}"]) for rows in (90, 5, 6)]
    assert_expected_inline(
        sw.shard_embeddings(sw.EmbeddingBags(tables), device=gpu()).extra_repr(),
        """plan={'t90': 'row_wise', 't5': 'table_wise', 't6': 'table_wise'}""",
    )


@pytest.mark.ranks(1, only=True)
@pytest.mark.parametrize("coalesced", [False, True])
def test_a_large_table_takes_exactly_the_update_that_a_plain_tensor_would(coalesced):
    bags = sw.EmbeddingBags([sw.Table("t", rows=3000, dim=256, features=["f"])])
    trained = sw.shard_embeddings(bags, device=gpu())
    batch = sw.JaggedBatch(["f"], torch.randint(3000, (5000,)), torch.full((500,), 10))
    loss_of(trained(batch)).backward()
    weight = trained.tables.t.weight
    if coalesced:
        weight.grad = weight.grad.coalesce()
    expected = weight.detach().clone().add_(weight.grad, alpha=-0.1)
    sgd(trained).step()
    assert torch.equal(weight, expected)


@pytest.mark.ranks(2, only=True)
def test_under_activation_checkpointing_ranks_may_read_different_outputs(rank):
    tables = [sw.Table(p, rows=2, dim=1, features=[p], pooling=p) for p in ("sum", "mean")]
    plan = {"sum": "table_wise", "mean": "table_wise"}
    trained = sw.shard_embeddings(sw.EmbeddingBags(tables), plan, device=gpu())
    batch = sw.JaggedBatch(["sum", "mean"], torch.tensor([0, 0, 1]), torch.tensor([1, 2]))
    name = tables[rank].name  # the table that this rank holds, too
    checkpoint(trained, batch, use_reentrant=False)[name].sum().backward()
    expected = {"sum": [[0.5], [0]], "mean": [[0.25], [0.25]]}
    assert trained.tables[name].weight.grad.to_dense().tolist() == expected[name]
