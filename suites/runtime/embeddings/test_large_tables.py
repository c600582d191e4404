"""The ways in which large tables are made faster on the CPU change no result."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import shardwise as sw
from suites.runtime.embeddings.programs import SHARDINGS

# Each half is large enough to be put in order and prefetched, and ids repeat within it.
ROWS, DIM, SAMPLES, IDS_A_BAG = 16_384, 40, 400, 30
FEATURES = ["read", "unread"]


def large_batch(seed, weighted):
    """Its weights are small integers, which add up exactly in any order."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2 * IDS_A_BAG, (len(FEATURES) * SAMPLES,), generator=generator)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    weights = torch.randint(1, 4, ids.shape, generator=generator).float()
    return sw.JaggedBatch(FEATURES, ids, lengths, weights if weighted else None)


def large_model():
    return sw.EmbeddingBags([sw.Table("t", rows=ROWS, dim=DIM, features=FEATURES, init=zeros)])


def zeros(weight):
    weight.zero_()


@pytest.mark.ranks(2, only=True)
def test_a_step_gives_the_unsharded_models_weights(rank, world_size):
    direction = torch.arange(SAMPLES * DIM).view(SAMPLES, DIM).float()
    for sharding in SHARDINGS:
        for weighted in (False, True):
            bags = large_model()
            trained = sw.shard_embeddings(bags, {"t": sharding})
            trained(large_batch(rank, weighted))["read"].backward(direction)
            for other in range(world_size):
                bags(large_batch(other, weighted))["read"].backward(direction / world_size)
            for model in (bags, trained):
                torch.optim.SGD(model.parameters(), lr=0.5).step()
            assert_close(sw.full_state_dict(trained), bags.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(1, only=True)
def test_a_repeated_ids_rows_are_added_in_the_batchs_order():
    trained, batch = sw.shard_embeddings(large_model()), large_batch(0, weighted=False)
    direction = torch.randn(len(FEATURES) * SAMPLES, DIM)
    torch.cat(list(trained(batch).values())).backward(direction)
    torch.optim.SGD(trained.parameters(), lr=1).step()

    rows = direction.repeat_interleave(batch.lengths, dim=0)
    in_order = torch.sparse_coo_tensor(batch.values[None], rows, (ROWS, DIM), check_invariants=True)
    assert torch.equal(trained.tables.t.weight, torch.zeros(ROWS, DIM).sub_(in_order))


def gradient_of(model, seed, scale=1):
    model.zero_grad()
    (model(large_batch(seed, weighted=False))["read"].sum() * scale).backward()
    return model.tables.t.weight.grad


@pytest.mark.ranks(1, only=True)
def test_a_gradients_memory_is_used_again_only_when_nothing_refers_to_it():
    trained = sw.shard_embeddings(large_model())
    kept = gradient_of(trained, 0)._values()[:5]
    address = gradient_of(trained, 1, scale=2)._values().data_ptr()
    assert kept.unique().tolist() == [1]

    size = trained.tables.t.weight.grad._values().nbytes
    trained.zero_grad()
    others = [torch.empty(size, dtype=torch.uint8) for _ in range(4)]  # they would take a freed one
    assert address not in [each.data_ptr() for each in others]
    assert gradient_of(trained, 2)._values().data_ptr() == address


@pytest.mark.ranks(1, only=True)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_large_gradients_accumulate_and_a_copy_has_its_own(set_to_none):
    bags = large_model()
    trained = sw.shard_embeddings(bags)
    gradient_of(trained, 0)
    trained.zero_grad(set_to_none=set_to_none)
    for seed in (1, 2, 3):
        for model in (bags, trained):
            (model(large_batch(seed, weighted=False))["read"].sum() * seed).backward()
    gradient_of(copy.deepcopy(trained), 4, scale=7)
    expected = bags.tables.t.weight.grad.to_dense()
    assert torch.equal(trained.tables.t.weight.grad.to_dense(), expected)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages"
)
@pytest.mark.ranks(1, only=True)
def test_a_large_shard_asks_for_huge_pages():
    # Too large for the C library to give it memory that was advised for something else.
    table = sw.Table("t", rows=1 << 18, dim=40, features=["f"], init=zeros)
    for device in ("meta", "cpu"):
        shard = sw.shard_embeddings(sw.EmbeddingBags([table], device=device)).tables.t.weight
        assert "hg" in flags_at(shard[len(shard) // 2].data_ptr())


def flags_at(address):
    """Those that Linux lists for the mapping that holds `address`."""
    mappings = Path("/proc/self/smaps").read_text()
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:([^\n]*)"
    for start, end, flags in re.findall(pattern, mappings, re.MULTILINE | re.DOTALL):
        if int(start, 16) <= address < int(end, 16):
            return flags.split()
    return []
