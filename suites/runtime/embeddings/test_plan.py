"""Where tables go, seen through the state keys of a model served on the meta device."""

from collections import Counter

from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise as sw
from suites.runtime.embeddings.programs import seeded


def shards(shapes, plan, world_size):
    """`{(rank, table): shape}`"""
    tables = [sw.Table(n, rows=rows, dim=dim, features=[n]) for n, (rows, dim) in shapes.items()]
    bags = sw.EmbeddingBags(tables, device="meta")
    state = sw.shard_for_serving(bags, plan, world_size=world_size).state_dict()
    return {(int(k.split(".")[1]), k.split(".")[3]): value.shape for k, value in state.items()}


def show(placed):
    return " ".join(f"{name}@{rank}:{r}x{c}" for (rank, name), (r, c) in placed.items())


def test_whole_tables_go_to_the_least_loaded_rank_from_rank_0():
    shapes = {"a": (2, 1), "b": (9, 1), "c": (3, 1), "d": (1, 1), "e": (1, 1)}
    placed = shards(shapes, dict.fromkeys(shapes, "table_wise"), 3)
    assert_expected_inline(show(placed), """a@0:2x1 d@0:1x1 e@0:1x1 b@1:9x1 c@2:3x1""")


def test_split_tables_are_cut_as_torch_chunk_cuts():
    placed = shards({"r": (5, 2), "c": (5, 2)}, {"r": "row_wise", "c": "column_wise"}, 4)
    assert_expected_inline(
        show(placed), """r@0:2x2 c@0:5x1 r@1:2x2 c@1:5x1 r@2:1x2 c@2:5x0 r@3:0x2 c@3:5x0"""
    )


def test_the_default_plan_splits_only_what_it_must():
    even = shards({"a": (100, 8), "b": (100, 8)}, None, 2)
    assert_expected_inline(show(even), """a@0:100x8 b@1:100x8""")
    skewed = shards({"small": (4, 8), "tall": (1000, 8), "flat": (1, 8000)}, None, 2)
    assert_expected_inline(show(skewed), """small@0:4x8 flat@0:1x8000 tall@1:1000x8""")


def test_tables_that_a_plan_leaves_out_are_placed_by_default():
    placed = shards({"a": (4, 8), "b": (1000, 8)}, {"a": "column_wise"}, 2)
    assert_expected_inline(show(placed), """a@0:4x4 b@0:500x8 a@1:4x4 b@1:500x8""")


@settings(seeded, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1000, 10**9), st.integers(1, 256)), min_size=1, max_size=8),
    st.integers(1, 9),
)
def test_the_default_plan_balances_memory(sizes, world_size):
    loads = Counter()
    for (rank, _), shape in shards(
        {f"t{i}": s for i, s in enumerate(sizes)}, None, world_size
    ).items():
        loads[rank] += shape.numel()
    assert loads.total() == sum(rows * dim for rows, dim in sizes)
    assert max(loads.values()) <= 1.1 * loads.total() / world_size
