"""A model built on the meta device gets its values shard by shard."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import rankwise
import shardwise as sw
from suites.runtime.devices import gpu
from suites.runtime.embeddings.programs import (
    MIXED_PLAN,
    SHARDINGS,
    IdAndPosition,
    mixed_batch,
    mixed_model,
)

ROWS, DIM = 1001, 48


def one_table(processor=None):
    table = sw.Table("t", rows=ROWS, dim=DIM, features=["f"])
    return sw.EmbeddingBags([table], processors=processor and {"f": processor}, device="meta")


class LargestTensor(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.ranks(4, device="accelerator")
@pytest.mark.parametrize("sharding", ["row_wise", "column_wise"])
def test_no_rank_ever_holds_more_than_its_shard(sharding, world_size, rank_device):
    share = max(-(-ROWS // world_size) * DIM, ROWS * -(-DIM // world_size))
    with LargestTensor() as largest:
        trained = sw.shard_embeddings(one_table(), {"t": sharding}, device=rank_device)
    assert trained.tables.t.weight.device.type == rank_device.type
    assert 0 < largest.elements <= share
    assert rankwise.device_memory().peak <= 4 * share + 4096


@pytest.mark.ranks(3)
def test_values_are_standard_normal_and_the_same_under_any_plan_and_rank_count(rank):
    torch.manual_seed(0)
    alone = sw.shard_for_serving(one_table(), world_size=1, devices=["cpu"])
    expected = alone.state_dict()["ranks.0.tables.t.weight"]
    assert len(expected.unique(dim=0)) == ROWS
    assert abs(expected.mean()) < 0.02 and abs(expected.std() - 1) < 0.02
    for sharding in SHARDINGS:
        torch.manual_seed(rank)  # only rank 0's counts
        trained = sw.shard_embeddings(one_table(), {"t": sharding}, device=gpu())
        assert torch.equal(sw.full_state_dict(trained)["tables.t.weight"], expected)


@pytest.mark.ranks(3)
def test_only_rank_0_needs_real_values(rank):
    trained = sw.shard_embeddings(mixed_model("meta" if rank else "cpu"), MIXED_PLAN, device=gpu())
    assert_close(trained(mixed_batch(rank)), mixed_model()(mixed_batch(rank)), check_device=False)


@pytest.mark.ranks(2)
def test_a_processor_that_was_given_with_values_keeps_them():
    processor = IdAndPosition()
    bags = one_table(processor).double()
    assert all(tensor.is_meta for tensor in bags.state_dict().values())
    assert_close(processor.state_dict(), IdAndPosition().state_dict())
    made = sw.shard_embeddings(bags, device=gpu()).processors.f
    assert_close(made.state_dict(), IdAndPosition().double().state_dict(), check_device=False)


@pytest.mark.ranks(2)
def test_a_processor_that_was_built_on_meta_is_reset_or_refused():
    with torch.device("meta"):
        resettable, bare = sw.PositionWeights(3), nn.Sequential(IdAndPosition())
    assert_close(
        sw.shard_embeddings(one_table(resettable), device=gpu()).processors.f.weight.cpu(),
        torch.ones(3),
    )
    with pytest.raises(ValueError, match=r"feature 'f'.* IdAndPosition has no reset_parameters"):
        sw.shard_embeddings(one_table(bare), device=gpu())


def test_a_model_on_meta_says_how_to_give_it_values():
    bags = mixed_model("meta")
    served = sw.shard_for_serving(bags, MIXED_PLAN, world_size=2)
    for module in (bags, served, sw.trace(served)):
        with pytest.raises(RuntimeError, match="assign=True"):
            module(mixed_batch(0))
    with pytest.raises(RuntimeError, match="assign=True"):
        sw.update_rows(served, "row_wise", torch.tensor([0]), torch.ones(1, 5))


class Decay(nn.Module):
    """Has a buffer that no state dict holds."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.empty(()))
        self.register_buffer("decay", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.scale)
        self.decay.copy_(0.5 ** torch.arange(4))

    def forward(self, ids, positions):
        return self.scale * self.decay[positions]


ONE_BAG = sw.JaggedBatch(["f"], torch.tensor([0, ROWS - 1]), torch.tensor([2]))
TRAINED = {"tables.t.weight": torch.ones(ROWS, DIM), "processors.f.scale": torch.tensor(4.0)}
POOLED = {"f": torch.full((1, DIM), 4 * (1 + 0.5))}


def loaded(processor):
    bags = one_table(processor)
    bags.load_state_dict(TRAINED, assign=True)
    return bags


def test_a_buffer_that_is_not_persistent_survives_the_meta_device():
    assert_close(loaded(Decay())(ONE_BAG), POOLED)


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_a_graph_comes_alive_with_loaded_values_and_buffers_that_are_not_persistent(built_on):
    with torch.device(built_on):
        processor = Decay()
    graph = sw.trace(sw.shard_for_serving(one_table(processor), world_size=2))
    served = sw.shard_for_serving(loaded(processor), world_size=2)
    assert_close(served(ONE_BAG), POOLED)
    graph.load_state_dict(served.state_dict(), assign=True)
    assert_close(graph(ONE_BAG), POOLED)


def test_a_processor_that_is_left_on_meta_is_named():
    bags = one_table(sw.PositionWeights(2))
    graph = sw.trace(sw.shard_for_serving(bags, world_size=2))
    for module in (bags, graph):
        state = module.state_dict()
        tables = {key: torch.ones(state[key].shape) for key in state if "tables." in key}
        module.load_state_dict(tables, assign=True, strict=False)
        with pytest.raises(RuntimeError, match=r"feature 'f'.* meta device.*assign=True"):
            module(ONE_BAG)


def test_a_processor_that_is_partly_loaded_keeps_what_was_loaded():
    bags = one_table(nn.Linear(1, 1))
    bags.load_state_dict({"processors.f.bias": torch.tensor([9.0])}, assign=True, strict=False)
    served = sw.shard_for_serving(bags, world_size=1, devices=["cpu"])
    assert served.state_dict()["ranks.0.processors.f.bias"] == 9
